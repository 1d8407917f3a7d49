// The charts of one job.

import { chartFigure, drawAll, points } from "./chart.js";
import { byId, say } from "./dom.js";
import * as format from "./format.js";
import { isTaskMeasure, measureAxis, measureChart, measureCurve, measureNames } from "./measures.js";
import { isFinished } from "./status.js";

const FROM_ZERO = { rangemode: "tozero" };
let drawn = null;

function marksOf(metrics) {
  const restart = ({ step }) => ({ step, kind: "restart", text: `Restarted after step ${format.count(step)}` });
  const skipped = (step) => ({ step, kind: "skipped", text: `Step ${format.count(step)} was skipped` });
  return [...metrics.restarts.map(restart), ...metrics.skipped_steps.map(skipped)];
}

export async function showCharts(job, metrics) {
  const names = job.spec.sources.map((source) => source.name);
  const hasData = metrics.curves.learning_rate || names.some((name) => metrics.sources[name]?.eval_loss);
  const waiting = isFinished(job) ? "This job ended before its first step." : "The charts begin with the first step.";
  say(byId("no-charts"), !hasData && waiting);
  byId("chart-grid").hidden = !hasData;
  const version = `${metrics.last_seq} ${innerWidth}`;
  if (!hasData || version === drawn) return;

  const marks = marksOf(metrics);
  const bySource = (curve, style) => names.map((name, color) => ({ name, color, ...points(metrics.sources[name]?.[curve]), ...style }));
  const as = (how) => (one) => ({ ...one, key: one.name, label: one.name, name: `${one.name}, ${how}` });
  const single = (name, curve, y, scale) => ({ series: [{ name, ...points(metrics.curves[curve], scale) }], marks, y, legend: false });
  const mix = [...bySource("weight", { dashed: true }).map(as("asked")), ...bySource("recent_share").map(as("delivered"))];
  const measured = (measure) => {
    const of = (kind, style) => names.map((name, color) => ({ name, color, ...measureCurve(metrics, name, measure, kind), ...style }));
    const series = [...of("metrics", { faint: true }).map(as("training")), ...of("eval_metrics", { dots: true }).map(as("held out"))];
    return [measureChart(measure, ...(isTaskMeasure(measure) ? [byId("eval-loss"), "held out"] : [byId("mix"), "held out, and faint in training"])), { series, y: measureAxis(measure) }];
  };
  const drift = () => {
    if (!byId("drift")) byId("mix").before(chartFigure("drift", "Drift", "the share of the base model's own answers that now begin otherwise"));
    return { drift: single("drift", "drift", { ...FROM_ZERO, tickformat: ".0%", hoverformat: ".1%" }) };
  };
  await drawAll({
    ...(metrics.curves.drift && drift()),
    "eval-loss": { series: bySource("eval_loss", { dots: true }), marks: marks.filter(({ kind }) => kind === "restart"), empty: "This job holds no rows out." },
    loss: { series: bySource("loss"), marks },
    ...Object.fromEntries(measureNames(metrics).map(measured)),
    mix: { series: mix, marks, y: { tickformat: ".0%", hoverformat: ".1%", range: [-0.02, 1.02] } },
    "learning-rate": single("learning rate", "learning_rate", { ...FROM_ZERO, tickformat: ".2~e", labelalias: { "0e+0": "0" } }),
    "grad-norm": single("gradient norm", "grad_norm", FROM_ZERO),
    speed: single("tokens a second", "tokens_per_second", { ...FROM_ZERO, hoverformat: ",.0f" }),
    memory: single("GB", "peak_memory_bytes", FROM_ZERO, 1e-9),
  });
  if (!byId("charts-panel").hidden) drawn = version;
}
