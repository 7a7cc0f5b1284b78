// From a stretch of steps to the one that gave it its colour.

import { get } from "./api.js";
import { bucketsOf } from "./charts.js";
import { job } from "./state.js";

/** The first step with NaN, else with an infinity, else the one of largest magnitude. */
export async function worstStep(key, { first_step, last_step, first_bad }) {
  if (Number.isInteger(first_bad) || first_step === last_step) return first_bad ?? first_step;
  const buckets = bucketsOf(await get("series", { ...job(), ...key, first_step, last_step }));
  if (!buckets.length) return first_step;
  return worstStep(
    key,
    buckets.reduce((best, bucket) => (bucket.absmax > best.absmax ? bucket : best)),
  );
}
