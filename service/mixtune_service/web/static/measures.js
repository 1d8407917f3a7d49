// The named metrics that a source has beside its loss. Any name is shown; the known ones get words and a unit.

import { chartFigure, points } from "./chart.js";
import { el } from "./dom.js";
import * as format from "./format.js";
import { sentence } from "./status.js";

const KNOWN = new Map([
  ["preference_accuracy", { label: "Preference accuracy", hint: "how often the good answer is favoured", isShare: true }],
  ["margin", { label: "Margin", hint: "by how much the good answer is favoured" }],
  ["chosen_logp", { label: "Log-likelihood of good answers", hint: "per token" }],
  ["rejected_logp", { label: "Log-likelihood of bad answers", hint: "per token" }],
]);

const about = (name) => KNOWN.get(name) ?? { label: sentence(name.replaceAll("_", " ")), isShare: /(^|_)accuracy$/.test(name) };

export const measureLabel = (name) => about(name).label;
export const measureValue = (name, value) => (about(name).isShare ? format.finePercent(value) : format.figure(value));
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
    const names = inOrder(summary ? delivered.keys() : curveNames(metrics?.sources[source], /^eval_metrics\.(.+)/s));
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
