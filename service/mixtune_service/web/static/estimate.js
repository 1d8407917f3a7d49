// What a job should take, before it starts.

import { el, tile } from "./dom.js";
import * as format from "./format.js";

const range = (ends, shown) => ends.map((end) => shown(end)).join(" to ");

export function estimateTiles(estimate) {
  if (!estimate) return el("p.note", "Its time and cost are unknown until a job with a model of about this size has finished on this hardware.");
  const { seconds, gpu_hours, cost, currency, hardware, runs, earlier_runs, cut_short } = estimate;
  const basis = earlier_runs ? `from ${format.counted(earlier_runs, "earlier job")} on ${hardware}` : `from the ${hardware}'s data sheet`;
  return el(
    "div.tiles",
    tile("Time", range(seconds, format.duration), format.listed(runs > 1 ? `for ${runs} runs, one after the other` : "once it has started", cut_short && "compute.max_hours may end it early")),
    tile("GPU hours", range(gpu_hours, format.hours), basis),
    cost && tile("Cost", range(cost, format.money), currency),
  );
}
