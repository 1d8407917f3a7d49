// Several jobs side by side: those that were ticked, or a sweep's, which the service ranks.

import { get, jobPath, keepFresh, optional } from "./api.js";
import { drawAll, points, prepareCharts, swatch } from "./chart.js";
import { byId, el, fill, say, table } from "./dom.js";
import { describe, lookUp } from "./files.js";
import * as format from "./format.js";
import { beforeAndAfter, heldOutMeasures, isTaskMeasure, leadOf, measureAxis, measureChart, measureCurve, measureLabel } from "./measures.js";
import { outcome, sourceNames, summaryOf } from "./outcome.js";
import { isMapping } from "./settings.js";
import { badge, isFinished, link, nameOf } from "./status.js";

const asked = new URLSearchParams(location.search);
let ids = [...new Set(asked.get("jobs")?.split(",").filter(Boolean))].slice(0, 20);
let sweep = null;
const loaded = new Map();
let drawn = null;

async function load(id, color) {
  const last = loaded.get(id);
  const found = last === null ? null : await optional(get(jobPath(id)));
  const job = found?.kind === "training" ? found : null;
  if (job && !(last && isFinished(job) && job.finished_at === last.job.finished_at)) {
    const parts = [get(`${jobPath(id)}/metrics?points=400`), get(`${jobPath(id)}/settings`), summaryOf(job)];
    const [metrics, settings, summary] = await Promise.all(parts);
    const [given, chosen] = [job.spec, settings.spec].map((spec) => new Map(flatten(spec)));
    const measures = heldOutMeasures(job, summary, metrics);
    loaded.set(id, { job, color, metrics, summary, given, chosen, measures, lead: leadOf(job, measures), ...outcome(job, summary, metrics) });
  }
  if (!job) loaded.set(id, null);
  return loaded.get(id);
}

/** Settings by keys such as `sources.client.weight`. */
function flatten(value, at = []) {
  const isSection = isMapping(value);
  if (!isSection && !isMapping(value?.[0])) return [[at.join("."), value]];
  return Object.entries(value).flatMap(([key, inner]) => flatten(inner, [...at, isSection ? key : (inner.name ?? key)]));
}

async function refresh() {
  if (asked.get("sweep")) {
    sweep = await get(`/v1/sweeps/${encodeURIComponent(asked.get("sweep"))}`);
    ids = sweep.runs.map((run) => run.job_id).sort(); // so that each keeps its colour
    say(byId("verdict"), sweep.verdict);
  }
  const found = (await Promise.all(ids.map(load))).filter(Boolean);
  const isByAccuracy = differInBeta(found);
  const lead = sharedLead(found);
  const runs = ranked(found, isByAccuracy, lead); // Every table and legend has them in this order.
  const missing = ids.filter((id) => !loaded.get(id));
  say(byId("missing"), missing.length > 0 && `Left out, because they are deleted or another team's: ${missing.join(", ")}.`);
  byId("nothing").hidden = runs.length > 0;
  byId("comparison").hidden = !runs.length;
  if (!runs.length) return;
  const starts = runs.filter((run) => run.learned).map((run) => run.learned.before);
  byId("unlike").hidden = !(Math.max(...starts) > 1.01 * Math.min(...starts));
  await lookUp(runs.flatMap((run) => [...run.chosen.values()]));
  byId("by-accuracy").hidden = !isByAccuracy;
  byId("measured").hidden = runs.every((run) => !run.measures.length);
  fill(byId("ranking"), ranking(runs, isByAccuracy, lead));
  fill(byId("measures"), measures(runs));
  fill(byId("differences"), differences(runs));
  const version = runs.map((run) => `${run.metrics.last_seq} ${run.job.status}`).join();
  if (version !== drawn) await drawAll(charts(runs));
  drawn = version;
}

/** Jobs of one name are told apart by their ids. */
function labelOf({ job }) {
  const isShared = [...loaded.values()].some((other) => other && other.job.id !== job.id && nameOf(other.job) === nameOf(job));
  return isShared ? `${nameOf(job)} (${job.id.slice(0, 10)})` : nameOf(job);
}

const named = (run) => [swatch(run.color), link(run.job, labelOf(run))];
const byJob = (heading, runs, rows) => table([heading, ...runs.map((run) => el("th", named(run)))], rows);
const preferences = (run) => run.measures.filter(({ name, after }) => name === "preference_accuracy" && after != null);
const accuracyOf = (run) => preferences(run).reduce((sum, { after }, _, all) => sum + after / all.length, 0);

function differInBeta(runs) {
  const measured = runs.filter((run) => run.learned);
  const betas = measured.map((run) => preferences(run).map(({ source }) => run.chosen.get(`sources.${source}.beta`)).join());
  return betas.every(Boolean) && new Set(betas).size > 1;
}

/** The task's metric, if all jobs that have been evaluated lead with the same. */
function sharedLead(runs) {
  const names = new Set(runs.filter((run) => run.learned).map((run) => run.lead?.name));
  return names.size === 1 ? [...names][0] : undefined;
}

const inSweep = ({ job }) => sweep?.runs.find((run) => run.job_id === job.id);

function sweepBadge(run) {
  const { job_id, tied, stopped_early } = inSweep(run);
  if (job_id === sweep.leader) return el("span.badge.best", sweep.at_rest ? "Best" : "Best so far");
  return tied ? el("span.badge.best", "Within the noise") : stopped_early ? el("span.badge.paused", { title: run.job.reason }, "Stopped early") : badge(run.job);
}

function ranked(runs, isByAccuracy, lead) {
  if (sweep) return runs.toSorted((one, other) => sweep.runs.indexOf(inSweep(one)) - sweep.runs.indexOf(inSweep(other)));
  const byLoss = runs.toSorted((one, other) => (one.learned?.change ?? 1e9) - (other.learned?.change ?? 1e9));
  if (lead) return byLoss.sort((one, other) => (other.lead?.after ?? -1e9) - (one.lead?.after ?? -1e9));
  return isByAccuracy ? byLoss.sort((one, other) => accuracyOf(other) - accuracyOf(one)) : byLoss;
}

function ranking(runs, isByAccuracy, lead) {
  const measured = runs.filter((run) => run.learned && run.forgot);
  const learnedMost = !sweep && runs.length > 1 && !isByAccuracy && !lead && runs[0].learned?.change < 0 && runs[0];
  const forgotLeast = measured.length > 1 && measured.toSorted((one, other) => one.forgot.change - other.forgot.change)[0];
  const highest = !sweep && lead && runs[1]?.lead?.after < runs[0].lead?.after && runs[0];
  const row = (run) => [
    el("td", named(run)),
    el("td", sweep ? sweepBadge(run) : badge(run.job)),
    ...(lead ? [el("td.figure", run === highest && el("span.badge.best", "Highest"), " ", run.lead ? beforeAndAfter(run.lead) : "–")] : []),
    el("td.figure", run === learnedMost && el("span.badge.best", "Learned most"), " ", el("strong", format.change(run.learned?.change))),
    el("td.figure", format.loss(run.learned?.after)),
    el(
      "td.figure",
      run.overBudget || inSweep(run)?.within_budget === false ? el("span.badge.error", "Over budget") : run === forgotLeast && el("span.badge.best", "Forgot least"),
      " ",
      run.forgot ? el("strong", format.change(run.forgot.change)) : el("span.quiet", "not measured"),
    ),
    el("td.figure", format.count(run.job.step)),
    el("td.figure", format.duration(run.summary?.seconds)),
  ];
  const figures = [...(lead ? [measureLabel(lead)] : []), "Loss on your data", "Ends at", "Loss on general data", "Steps", "Training time"];
  const rows = runs.map(row);
  // On a phone, each figure stands beside its own heading.
  for (const cells of rows) figures.forEach((heading, index) => (cells[index + 2].dataset.label = heading));
  return table(["Job", "Status", ...figures.map((heading) => el("th.figure", heading))], rows);
}

function measures(runs) {
  const keyOf = ({ source, name }) => JSON.stringify([source, name]);
  const all = new Map(runs.flatMap((run) => run.measures).map((measure) => [keyOf(measure), measure]));
  const row = ([key, { source, name }]) => [
    el("th", { scope: "row" }, measureLabel(name), el("p.hint", source)),
    runs.map((run) => run.measures.find((one) => keyOf(one) === key)).map((one) => el("td", one ? beforeAndAfter(one) : "–")),
  ];
  return byJob("Before → after", runs, [...all].map(row));
}

/** First what was set differently, and then what the runs that have begun chose differently by themselves. */
function differences(runs) {
  const differs = (among, which, key) => new Set(among.map((run) => JSON.stringify(run[which].get(key) ?? null))).size > 1;
  // Of a source that only some jobs have, its path and weight say enough.
  const isShared = (key) => !key.startsWith("sources.") || /\.(path|weight)$/.test(key) || runs.every((run) => run.chosen.has(key));
  const keys = [...new Set(runs.flatMap((run) => [...run.chosen.keys()]))].filter((key) => key !== "name" && isShared(key));
  const set = keys.filter((key) => differs(runs, "given", key) && differs(runs, "chosen", key));
  const begun = runs.filter((run) => run.job.step > 0);
  const chosen = keys.filter((key) => !differs(runs, "given", key) && differs(begun, "chosen", key));
  if (!set.length && !chosen.length) return el("p.empty.quiet", "Their settings are the same.");
  const text = (value) => (value == null ? "–" : typeof value === "string" ? describe(value) : JSON.stringify(value));
  const row = (key, hint) => [el("th", { scope: "row" }, key, el("p.hint", hint)), runs.map((run) => el("td", text(run.chosen.get(key))))];
  return byJob("Setting", runs, [...set.map((key) => row(key)), ...chosen.map((key) => row(key, "chosen by the run"))]);
}

function charts(runs) {
  const of = (run, detail) => ({ key: run.job.id, label: labelOf(run), name: format.listed(labelOf(run), detail), color: run.color });
  const measureCharts = [...new Set(runs.flatMap((run) => run.measures.map(({ name }) => name)))].map((name) => {
    const sources = (run) => run.measures.filter((one) => one.name === name).map((one) => one.source);
    const curve = (run) => (source, index) => ({ ...of(run, source), ...measureCurve(run.metrics, source, name), dots: true, dashed: index > 0 });
    return [measureChart(name, byId(isTaskMeasure(name) ? "trade-off" : "general-loss"), "held out"), { series: runs.flatMap((run) => sources(run).map(curve(run))), y: measureAxis(name) }];
  });
  const heldOut = (general) =>
    runs.flatMap((run) =>
      sourceNames(run.job, general).map((name, index) => ({ ...of(run, name), ...points(run.metrics.sources[name]?.eval_loss), dots: true, dashed: index > 0 })),
    );
  const measured = runs.filter((run) => run.learned && run.forgot);
  const budgets = [...new Set(measured.map((run) => run.budget).filter(Boolean))];
  const axis = (text) => ({ title: { text, font: { size: 11 } }, tickformat: ".2~%", hoverformat: ".2%", rangemode: "tozero", zeroline: true });
  return {
    "trade-off": {
      series: measured.map((run) => ({ ...of(run), x: [run.forgot.change], y: [-run.learned.change], scatter: true })),
      lines: budgets.map((x) => ({ x, text: "budget" })),
      x: axis("Forgotten: rise of general loss"),
      y: axis("Learned: fall of your loss"),
      empty: "None of these jobs has measured both. Forgetting is measured on a general corpus.",
    },
    "own-loss": { series: heldOut(false), empty: "None of these jobs has been evaluated." },
    ...Object.fromEntries(measureCharts),
    "general-loss": { series: heldOut(true), empty: "None of these jobs has been evaluated on a general corpus." },
    loss: { series: runs.map((run) => ({ ...of(run), ...points(run.metrics.curves.loss) })) },
  };
}

prepareCharts();
keepFresh(refresh, () => 5);
