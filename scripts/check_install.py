"""Installs a wheel into a clean environment outside the checkout, and runs the demo and its page.

With `--git`, installs the last commit from a git+file:// URL instead.
"""

import re
import signal
import subprocess
import sys
import tempfile
import threading
import urllib.parse
import urllib.request
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DEADLINE = 120


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in files if "__pycache__" not in path.parts}


def install(home):
    venv.create(home / "venv", with_pip=True, symlinks=True)
    pip = [home / "venv/bin/pip", "--quiet", "--disable-pip-version-check"]
    if "--git" in sys.argv:
        source = f"git+{ROOT.as_uri()}"
    else:
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", home, ROOT], check=True)
        (source,) = home.glob("*.whl")
    subprocess.run([*pip, "install", source], check=True)
    (installed,) = home.glob("venv/lib/*/site-packages/dbgstream")
    assert (installed / "py.typed").exists()
    missing = files_in(ROOT / "dbgstream") - files_in(installed)
    assert not missing, f"not installed: {sorted(map(str, missing))}"
    return home / "venv/bin/dbgstream"


def check_page(link):
    browser = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
    )
    assert b"<script" in browser.open(link, timeout=DEADLINE).read()
    static = ROOT / "dbgstream/_web/static"
    files = [*static.rglob("*.js"), *static.rglob("*.css")]
    assert files
    for file in files:
        url = urllib.parse.urljoin(link, f"/static/{file.relative_to(static)}")
        assert browser.open(url, timeout=DEADLINE).read() == file.read_bytes(), url


def main():
    with tempfile.TemporaryDirectory() as directory:
        program = install(Path(directory))
        subprocess.run([program, "demo"], cwd=directory, check=True, timeout=DEADLINE)
        command = [program, "demo", "--web"]
        with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as demo:
            watchdog = threading.Timer(DEADLINE, demo.kill)
            watchdog.start()
            try:
                links = (re.search(r"http://\S+token=\S+", line) for line in demo.stdout)
                check_page(next(filter(None, links))[0])
            finally:
                demo.send_signal(signal.SIGINT)
                demo.communicate()
                watchdog.cancel()
    print("The installed package runs the demo and serves its page.")


if __name__ == "__main__":
    main()
