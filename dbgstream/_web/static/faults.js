// A banner for each job that the trap holds at a fault: the finding, any tensor, and the choices.

import { get, linkWithToken, nullIfMissing, post } from "./api.js";
import { attempt, byId, h, select, show, toast } from "./dom.js";
import { badges, count, signature, spread } from "./format.js";
import { live, on, refreshStatus, runId } from "./state.js";
import { whyLink } from "./views/finding.js";

const SHOWN = 3;
const CHOICES = [
  ["stop", "Stop the job", "The job stops."],
  ["continue", "Apply the update", "The job goes on with this update."],
  ["skip", "Skip the update", "The job skips this update, and goes on."],
];
const banners = new Map(); // fault id -> banner

function inspector(fault) {
  const names = h("datalist", { id: `names-${fault.id}` });
  const name = h("input.mono", {
    "aria-label": "Tensor",
    placeholder: "evidence, a weight, or NAME/grad",
    list: names.id,
    size: 34,
    required: true,
  });
  const [rankPicker, result] = [h("span"), h("span.row", { role: "status" })];

  async function onsubmit(event) {
    event.preventDefault();
    const where = { fault: fault.id, name: name.value.trim(), rank: rankPicker.firstChild?.value };
    let shown;
    try {
      const { event: tensor, nonfinite } = await get("tensor", where);
      shown = [
        h("span.mono", {}, `${tensor.name} ${signature(tensor)}`),
        badges(tensor.stats),
        h("span.mono", {}, tensor.missing ?? spread(tensor.stats, tensor.dtype)),
        nonfinite.length > 0 && h("span.mono", {}, `first at [${nonfinite[0].index.join(", ")}]`),
        !tensor.missing && h("a", { href: linkWithToken("api/tensor/npy", where) }, "Download .npy"),
      ];
    } catch (error) {
      shown = h("span.problem", {}, error.message);
    }
    result.replaceChildren(h("span.row", {}, shown));
  }

  function offer(finding, ranks) {
    const exhibits = [finding.tensor, ...finding.inputs, ...finding.evidence, ...finding.parameters];
    const known = new Set(exhibits.filter(Boolean).map((exhibit) => exhibit.name));
    names.replaceChildren(...[...known].map((value) => h("option", { value })));
    const options = ranks.map((rank) => [rank, `rank ${rank}`]);
    show(rankPicker, ranks, () => ranks.length > 1 && select("Rank of the tensor", options, finding.rank));
  }

  return {
    element: h("form.row", { onsubmit }, name, names, rankPicker, h("button", {}, "Show"), result),
    offer,
  };
}

function makeBanner(fault) {
  const [whereabouts, report] = [h("span"), h("pre")];
  const [headline, explain] = [h("summary"), h("span")];
  const tensors = inspector(fault);
  let shownRanks = "";

  const decide = attempt(async (decision, confirmation) => {
    await post(`faults/${fault.id}`, { decision });
    toast(confirmation);
    refreshStatus();
  });

  const update = attempt(async ({ run, step, ranks, seconds_left }) => {
    const held = ranks.length > 1 ? `${ranks.length} ranks` : `rank ${ranks[0]}`;
    whereabouts.textContent = `${run}, ${held}, step ${count(step)}: ${count(Math.floor(seconds_left))} s left to decide`;
    // A rank that is held later may be the one where the fault began.
    if (shownRanks === String(ranks)) return;
    shownRanks = String(ranks);
    const found = await get(`faults/${fault.id}`).catch(nullIfMissing);
    if (!found) return;
    headline.textContent = found.report[0];
    report.textContent = found.report.slice(1).join("\n");
    explain.replaceChildren(
      h("a.button", { href: whyLink({ ...found.finding, run: runId(fault) }) }, "See why"),
    );
    tensors.offer(found.finding, ranks);
  });

  const buttons = CHOICES.map(([decision, label, confirmation]) =>
    h(
      decision === "skip" ? "button.primary" : "button",
      { onclick: () => decide(decision, confirmation) },
      label,
    ),
  );
  const element = h(
    "div.banner",
    { role: "region", "aria-label": "Held at a fault" },
    h("div.row", {}, h("strong.held", {}, "Held"), whereabouts, h("div.row.actions", {}, explain, buttons)),
    h("details", {}, headline, report),
    tensors.element,
  );
  return { element, update };
}

function draw() {
  const faults = live.problem ? [] : live.status.faults.slice(0, SHOWN);
  for (const [id, banner] of banners) {
    if (faults.some((fault) => fault.id === id)) continue;
    banner.element.remove();
    banners.delete(id);
  }
  for (const fault of faults) {
    if (!banners.has(fault.id)) {
      banners.set(fault.id, makeBanner(fault));
      byId("pauses").prepend(banners.get(fault.id).element);
    }
    banners.get(fault.id).update(fault);
  }
}

export const mountFaults = () => on("status", draw);
