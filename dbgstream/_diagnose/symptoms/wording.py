"""The sentences of each symptom."""

from collections.abc import Iterable, Mapping, Sequence

from ..._core.symptom import Symptom
from ..wording import listed, steps_text
from .samples import Activation, Layer, Weight
from .trends import Growth, Leap, Task

_MOST_NAMES = 200

# What was not examined.
COMPILED = "The layers inside compiled code were not seen, so only their parameters were judged."
SHARDED = "Sharded parameters were not judged."
FAILED = "dbgstream failed to take some measurements: the job's log has the error."


def muted(kinds: Iterable[str]) -> str:
    return f"Muted in the job: {', '.join(kinds)}."


def untraced(layers: Sequence[str]) -> str:
    return f"{_quoted(layers)} got no gradient. Whether the output is used was not found out."


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))[:_MOST_NAMES]


def _quoted(names: Sequence[str]) -> str:
    return listed([f"`{name}`" for name in dict.fromkeys(names)], most=4)


def no_gradient(first: int, last: int, weights: list[Weight]) -> Symptom:
    layers = [each.layer for each in weights]
    if all(each.gradient is None for each in weights):
        got = "no gradient, though the output is used,"
        advice = (
            "Look for detach, .data, NumPy, argmax or a new tensor on the way to the loss, or a "
            "reentrant checkpoint whose inputs need no gradient. If it is meant, freeze the module."
        )
    else:
        got = "a gradient of exactly 0"
        advice = (
            "Look for round, sign, a clamp, a dead activation or a factor of 0 on the way to the "
            "loss, and for layers that all start at zero."
        )
    summary = f"{_quoted(layers)} got {got} in every sample of {steps_text(first, last)}."
    return Symptom("no_gradient", _names(layers), first, summary, advice)


def not_optimized(first: int, last: int, weights: list[Weight]) -> Symptom:
    names = [each.name for each in weights]
    largest = max(each.gradient or 0 for each in weights)
    summary = (
        f"No optimizer has {_quoted(names)}, which got gradients (of norm up to {largest:.3g}) "
        f"and did not change in {steps_text(first, last)}."
    )
    advice = (
        "Make the optimizer after the model is complete, or use add_param_group. "
        "If it is meant, set requires_grad to False."
    )
    if not all(each.is_registered for each in weights):
        advice = "parameters() leaves out modules in a plain list or dict: use nn.ModuleList."
    return Symptom("not_optimized", _names(names), first, summary, advice)


def updates_vanish(first: int, last: int, weights: list[Weight]) -> Symptom:
    names, one = [each.name for each in weights], weights[0]
    summary = (
        f"Updates of {_quoted(names)} round away: {one.stuck:.0%} of the sampled elements of "
        f"`{one.name}` stay as they are, at step {last}. Near {one.rms:.3g}, {one.dtype} moves in "
        f"steps of about {one.rms * one.epsilon:.1g}, and the learning rate is {one.rate:.3g}."
    )
    advice = "Keep these weights in float32, and use autocast for speed."
    if one.epsilon < 1e-4:
        advice = "Learn an offset from these large values, or use float64."
    return Symptom("updates_vanish", _names(names), first, summary, advice)


def gradients_not_cleared(first: int, times: int, layers: Sequence[str], norm: float) -> Symptom:
    summary = (
        f"The gradients of {_quoted(layers)} carried over from one update into the next, "
        f"in {times} checks out of {times}. The last time their norm was {norm:.3g}."
    )
    advice = "Call zero_grad() on each optimizer, once for every step() of it."
    return Symptom("gradients_not_cleared", _names(layers), first, summary, advice)


def eval_mode(first: int, updates: int, layers: Sequence[str]) -> Symptom:
    summary = (
        f"The whole model was in eval mode for {updates} updates in a row, which turns off the "
        f"dropout or batch statistics of {_quoted(layers)}."
    )
    advice = "Call model.train() after loading the model, and after each validation."
    return Symptom("eval_mode", _names(layers), first, summary, advice)


def dead_units(first: int, last: int, layer: Layer) -> Symptom:
    state = (layer.activation or Activation.RECTIFIER).value
    summary = (
        f"`{layer.name}` is {state} for {layer.flat:.1%} of its outputs, and {layer.dead:.0%} of "
        f"its units for the whole batch, in {steps_text(first, last)}. Hardly any gradient passes."
    )
    advice = "Check the scale of its inputs, the bias before it, and the learning rate."
    return Symptom("dead_units", (layer.name,), first, summary, advice)


def near_overflow(step: int, layer: Layer, peak: float) -> Symptom:
    summary = (
        f"The output of `{layer.name}` reaches {peak:.5g}, and {layer.dtype} ends at "
        f"{layer.limit:.5g}."
    )
    advice = "Scale its inputs down, or work with logarithms."
    if layer.dtype == "float16":
        advice = "Scale its inputs down, or compute it in bfloat16 or float32."
    return Symptom("near_overflow", (layer.name,), step, summary, advice)


def layer_diverging(step: int, layer: Layer, growth: Growth) -> Symptom:
    summary = (
        f"The output of `{layer.name}` grew steadily, from an RMS of {growth.base:.3g} to "
        f"{layer.rms:.3g}, in {steps_text(growth.step, step)}."
    )
    advice = "Lower the learning rate, normalize before this layer, and check the loss's sign."
    return Symptom("diverging", (layer.name,), growth.step, summary, advice)


def logits_diverging(step: int, layer: str, gap: float, growth: Growth) -> Symptom:
    summary = (
        f"The attention logits of `{layer}` grew steadily, from {growth.base:.3g} to {gap:.3g} "
        f"above their mean, in {steps_text(growth.step, step)}. A query then sees only one key."
    )
    advice = "Check their scale, normalize the queries and keys, or lower the learning rate."
    return Symptom("diverging", (layer,), growth.step, summary, advice)


def loss_diverging(step: int, task: Task) -> Symptom:
    summary = (
        f"The loss's magnitude grew steadily, from {task.growth.base:.3g} to {task.level:.3g}, "
        f"in {steps_text(task.growth.step, step)}."
    )
    advice = "Lower the learning rate, scale the inputs, and check the loss's sign and targets."
    return Symptom("diverging", (), task.growth.step, summary, advice)


def spike(
    what: str, leap: Leap, rows: Mapping[int, str], batch: Sequence[str], is_skipped: bool
) -> Symptom:
    """`rows` has the name of the tensor in which each stands out."""
    summary = (
        f"The {what} leapt to {leap.value:.4g}, from a recent median of {leap.median:.4g} and a "
        f"maximum of {leap.highest:.4g}."
    )
    if rows:
        which = f"Row {listed(sorted(rows))} stands"
        if len(rows) > 1:
            which = f"Rows {listed(sorted(rows))} stand"
        summary += f" {which} out in {_quoted(list(rows.values()))}, which is the likely cause."
    advice = f"Look at the batch, saved as {_quoted(batch)}." if batch else "Look at that batch."
    if is_skipped:
        summary += " The update was skipped."
    else:
        advice += " --skip-spikes drops such updates."
    samples = tuple(sorted(rows))
    return Symptom("spike", (), leap.step, summary, advice, samples=samples, batch=tuple(batch))


def ranks_differ(
    first: int, last: int, names: Sequence[str], worst: str, norms: Mapping[int, float]
) -> Symptom:
    low, high = min(norms, key=norms.__getitem__), max(norms, key=norms.__getitem__)
    summary = (
        f"The replicas of {_quoted(names)} differ. At step {last} the norm of `{worst}` is "
        f"{norms[low]:.7g} on rank {low} and {norms[high]:.7g} on rank {high}."
    )
    advice = (
        "Call the DistributedDataParallel wrapper and not its module, unfreeze before wrapping, "
        "and clip, schedule and step alike on every rank."
    )
    return Symptom("ranks_differ", _names(names), first, summary, advice)
