// Several jobs side by side.

import { get, jobPath, keepFresh, optional } from "./api.js";
import { drawAll, points, swatch } from "./chart.js";
import { byId, el, fill, say, table } from "./dom.js";
import { describe, lookUp } from "./files.js";
import * as format from "./format.js";
import { outcome, sourceNames, summaryOf } from "./outcome.js";
import { badge, isFinished, link, nameOf } from "./status.js";

const ids = [...new Set(new URLSearchParams(location.search).get("jobs")?.split(",").filter(Boolean))].slice(0, 20);
const loaded = new Map();
let drawn = null;

async function load(id, color) {
  const last = loaded.get(id);
  const job = last === null ? null : await optional(get(jobPath(id)));
  if (job && !(last && isFinished(job) && job.finished_at === last.job.finished_at)) {
    const parts = [get(`${jobPath(id)}/metrics?points=400`), get(`${jobPath(id)}/settings`), summaryOf(job)];
    const [metrics, settings, summary] = await Promise.all(parts);
    loaded.set(id, { job, color, metrics, summary, settings: flatten(settings.spec), ...outcome(job, summary, metrics) });
  }
  if (!job) loaded.set(id, null);
  return loaded.get(id);
}

/** Settings by keys such as `sources.client.weight`. */
function flatten(value, at = []) {
  const isSection = value?.constructor === Object;
  if (!isSection && value?.[0]?.constructor !== Object) return [[at.join("."), value]];
  return Object.entries(value).flatMap(([key, inner]) => flatten(inner, [...at, isSection ? key : (inner.name ?? key)]));
}

async function refresh() {
  const runs = (await Promise.all(ids.map(load))).filter(Boolean);
  const missing = ids.filter((id) => !loaded.get(id));
  say(byId("missing"), missing.length > 0 && `Left out, because they are deleted or another team's: ${missing.join(", ")}.`);
  byId("nothing").hidden = runs.length > 0;
  byId("comparison").hidden = !runs.length;
  if (!runs.length) return;
  const starts = runs.filter((run) => run.learned).map((run) => run.learned.before);
  byId("unlike").hidden = !(Math.max(...starts) > 1.01 * Math.min(...starts));
  fill(byId("ranking"), ranking(runs));
  await lookUp(runs.flatMap((run) => run.settings.map(([, value]) => value)));
  fill(byId("differences"), differences(runs));
  const version = runs.map((run) => `${run.metrics.last_seq} ${run.job.status}`).join();
  if (version !== drawn) await drawAll(charts(runs));
  drawn = version;
}

const named = (run) => [swatch(run.color), link(run.job)];

function ranking(runs) {
  const ranked = runs.toSorted((one, other) => (one.learned?.change ?? 1e9) - (other.learned?.change ?? 1e9));
  const measured = runs.filter((run) => run.learned && run.forgot);
  const learnedMost = runs.length > 1 && ranked[0].learned?.change < 0 && ranked[0];
  const forgotLeast = measured.length > 1 && measured.toSorted((one, other) => one.forgot.change - other.forgot.change)[0];
  const row = (run) => [
    el("td", named(run)),
    el("td", badge(run.job)),
    el("td.figure", run === learnedMost && el("span.badge.best", "Learned most"), " ", el("strong", format.change(run.learned?.change))),
    el("td.figure", format.loss(run.learned?.after)),
    el(
      "td.figure",
      run.overBudget ? el("span.badge.error", "Over budget") : run === forgotLeast && el("span.badge.best", "Forgot least"),
      " ",
      run.forgot ? el("strong", format.change(run.forgot.change)) : el("span.quiet", "not measured"),
    ),
    el("td.figure", format.count(run.job.step)),
    el("td.figure", format.duration(run.summary?.seconds)),
  ];
  const figures = ["Loss on your data", "Ends at", "Loss on general data", "Steps", "Training time"];
  const rows = ranked.map(row);
  // On a phone, each figure stands beside its own heading.
  for (const cells of rows) figures.forEach((heading, index) => (cells[index + 2].dataset.label = heading));
  return table(["Job", "Status", ...figures.map((heading) => el("th.figure", heading))], rows);
}

function differences(runs) {
  const settings = runs.map((run) => new Map(run.settings));
  const text = (value) => (value == null ? "–" : typeof value === "string" ? describe(value) : JSON.stringify(value));
  const keys = [...new Set(settings.flatMap((one) => [...one.keys()]))].filter((key) => key !== "name");
  // Of a source that only some jobs have, its path and weight say enough.
  const isShared = (key) => !key.startsWith("sources.") || /\.(path|weight)$/.test(key) || settings.every((one) => one.has(key));
  const differing = keys.filter((key) => isShared(key) && new Set(settings.map((one) => JSON.stringify(one.get(key) ?? null))).size > 1);
  if (!differing.length) return el("p.empty.quiet", "Their settings are the same.");
  const rows = differing.map((key) => [el("th", { scope: "row" }, key), settings.map((one) => el("td", text(one.get(key))))]);
  return table(["Setting", ...runs.map((run) => el("th", named(run)))], rows);
}

function charts(runs) {
  const of = (run, detail) => ({ key: run.job.id, label: nameOf(run.job), name: format.listed(nameOf(run.job), detail), color: run.color });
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
    "general-loss": { series: heldOut(true), empty: "None of these jobs has been evaluated on a general corpus." },
    loss: { series: runs.map((run) => ({ ...of(run), ...points(run.metrics.curves.loss) })) },
  };
}

keepFresh(refresh, () => 5);
