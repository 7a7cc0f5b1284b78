"""The kinds of note that dbgstream itself sends. docs/protocols.md says what each holds."""

from enum import StrEnum


class NoteKind(StrEnum):
    """`Note.kind` is plain text, since users send kinds of their own: compare with `==`."""

    GAP = "gap"  # the job dropped tensors here
    LOST = "lost"  # the job ended without a goodbye
    EDIT = "edit"  # the job went on with an edited tensor
    NOTICE = "notice"  # why some watch cannot fire

    VITALS = "vitals"  # values of series, which a recording keeps apart from its notes
    # `symptom.py` defines their data.
    SYMPTOM = "symptom"
    CHECKUP = "checkup"
    CHECKSUMS = "checksums"

    GRAPH = "graph"
    MODULES = "modules"  # the tensors that each PyTorch module returns in an exported ONNX model

    # From the trap. `finding.py` defines their data.
    TRAP = "trap"
    SKIPPED = "skipped"
    COVERAGE = "coverage"
    CONTAINED = "contained"  # only in recordings of format 1

    # From TensorFlow's debugger.
    RUN = "run"
    TRACEBACK = "traceback"
    SOURCES = "sources"
