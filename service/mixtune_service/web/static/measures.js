// The named metrics that a source has beside its loss. Any name is shown; the known ones get words and a unit.

import { chartFigure, points } from "./chart.js";
import { el } from "./dom.js";
import * as format from "./format.js";
import { sentence } from "./status.js";

const TASK = new Map([
  ["accuracy", "Accuracy"],
  ["macro_f1", "Macro F1"],
  ["exact_match", "Exact match"],
  ["number", "Right final number"],
  ["json_fields", "Right JSON fields"],
  ["json_valid", "Valid JSON"],
  ["tool_call", "Right tool calls"],
  ["tool_name", "Right tool names"],
  ["judge", "Wins before the judge"],
  ["chrf", "chrF"],
  ["rouge_l", "ROUGE-L"],
  ["no_label", "Answers that are no label"],
]);
const PREFERENCE = new Map([
  ["preference_accuracy", { label: "Preference accuracy", hint: "how often the good answer is favoured", isShare: true }],
  ["margin", { label: "Margin", hint: "by how much the good answer is favoured" }],
  ["chosen_logp", { label: "Log-likelihood of good answers", hint: "per token" }],
  ["rejected_logp", { label: "Log-likelihood of bad answers", hint: "per token" }],
]);
const KNOWN = new Map([...[...TASK].map(([name, label]) => [name, { label, isShare: true }]), ...PREFERENCE]);

const about = (name) => KNOWN.get(name) ?? { label: sentence(name.replaceAll("_", " ")), isShare: /(^|_)accuracy$/.test(name) };

export const measureLabel = (name) => about(name).label;
export const measureValue = (name, value) => (about(name).isShare ? format.finePercent(value) : format.figure(value));
export const isLowerBetter = (name) => name === "no_label";

/** A difference with its sign; of shares, in points. */
export function measureChange(name, value) {
  const digits = about(name).isShare ? Math.abs(100 * value).toFixed(1) : format.figure(Math.abs(value));
  return `${Number(digits) === 0 ? "" : value < 0 ? "−" : "+"}${digits}`;
}

/** Whether it scores generated answers. */
export const isTaskMeasure = (name) => !PREFERENCE.has(name);

/** The figure that a job is judged by, if it scores answers: the one that selects, or else its first. */
export function leadOf(job, measures) {
  const own = job.spec.sources.flatMap((source) => source.metrics ?? []).map((metric) => metric.split(":").at(-1));
  const scored = measures.filter(({ name, after }) => (TASK.has(name) || own.includes(name)) && after != null);
  const selecting = scored.find(({ source, name }) => job.spec.eval?.select === `${source}/${name}`);
  return selecting ?? scored.find(({ name }) => name === own[0]) ?? scored[0] ?? null;
}

export const measureAxis = (name) => (about(name).isShare ? { tickformat: ".0%", hoverformat: ".1%", range: [-0.02, 1.02] } : {});
export const measureCurve = (metrics, source, name, kind = "eval_metrics") => points(metrics.sources[source]?.[`${kind}.${name}`]);

/** The known ones first, in their order. */
function inOrder(names) {
  const all = new Set(names);
  return [...new Set([...KNOWN.keys(), ...all])].filter((name) => all.has(name));
}

const curveNames = (curves, pattern) => Object.keys(curves ?? {}).flatMap((key) => pattern.exec(key)?.[1] ?? []);

export const measureNames = (metrics) => inOrder(Object.values(metrics.sources).flatMap((curves) => curveNames(curves, /^(?:eval_)?metrics\.(.+)/s)));

/** Each is `{source, name, before, after, interval}`: of the delivered model if there is one, else of the latest evaluation. */
export function heldOutMeasures(job, summary, metrics) {
  return job.spec.sources.flatMap(({ name: source }) => {
    const delivered = new Map(Object.entries(summary?.sources[source]?.metrics ?? {}));
    const found = summary ? [...delivered.keys()] : curveNames(metrics?.sources[source], /^eval_metrics\.(.+)/s);
    const names = summary && found.some(isTaskMeasure) ? found : inOrder(found); // A summary has its leading one first.
    return names.map((name) => ({ source, name, ...(delivered.get(name) ?? ends(measureCurve(metrics, source, name))) }));
  });
}

const ends = ({ x, y }) => ({ before: x[0] === 0 ? y[0] : null, after: x.at(-1) > 0 ? y.at(-1) : null });

export const beforeAndAfter = ({ name, before, after }) => [el("span.quiet", `${measureValue(name, before)} → `), el("strong", measureValue(name, after))];

/** Makes sure that a measure has a chart, placed before `next`, and gives the chart's id. */
export function measureChart(name, next, hint) {
  const id = `measure-${name}`;
  if (!document.getElementById(id)) next.before(chartFigure(id, measureLabel(name), format.listed(about(name).hint, hint)));
  return id;
}
