// What a run learned and what it forgot, from its held-out losses.

import { get, jobPath, optional } from "./api.js";

const summaries = new Map();

/** Only of a job that succeeded. It is fetched once for each time that the job ended. */
export async function summaryOf(job) {
  if (job.status !== "succeeded") return null;
  const key = `${job.id} ${job.finished_at}`;
  if (!summaries.has(key)) summaries.set(key, await optional(get(`${jobPath(job.id)}/summary`)));
  return summaries.get(key);
}

/** Replay and watched sources show forgetting; all others are what the job is meant to learn. */
const isGeneral = (source) => Boolean(source.replay) || source.weight === 0;

export const sourceNames = (job, general) =>
  job.spec.sources.filter((source) => isGeneral(source) === general).map((source) => source.name);

/** Of the delivered model if there is one, and else of the latest evaluation. */
function heldOut(name, summary, metrics) {
  const curve = metrics?.sources[name]?.eval_loss;
  const [before, after] = summary
    ? [summary.sources[name]?.eval_loss_before, summary.sources[name]?.eval_loss_after]
    : curve?.steps[0] === 0 && curve.steps.length > 1
      ? [curve.values[0], curve.values.at(-1)]
      : [];
  return before && after != null ? { name, before, after, change: after / before - 1 } : null;
}

/** `learned` is the mean over the job's own sources, and `forgot` the general source that rose most; or null. */
export function outcome(job, summary, metrics) {
  const measured = (general) => sourceNames(job, general).map((name) => heldOut(name, summary, metrics)).filter(Boolean);
  const own = measured(false);
  const [before, after] = ["before", "after"].map((key) => own.reduce((sum, one) => sum + one[key], 0) / own.length);
  const name = own.length === 1 ? own[0].name : `${own.length} sources`;
  const forgot = measured(true).sort((one, other) => other.change - one.change)[0] ?? null;
  const budget = job.spec.mix?.forgetting_budget ?? null;
  return {
    learned: own.length ? { name, before, after, change: after / before - 1 } : null,
    forgot,
    budget,
    overBudget: summary?.forgetting_budget ? !summary.forgetting_budget.held : budget != null && forgot?.change > budget,
  };
}
