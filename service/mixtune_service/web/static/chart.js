// Draws one chart with Plotly, in the page's colours. The legend is the page's own, so that it wraps and takes focus.

import { ApiError } from "./api.js";
import { byId, el, fill, say } from "./dom.js";

const darkness = matchMedia("(prefers-color-scheme: dark)");
const CONFIG = { displayModeBar: false, responsive: true, showTips: false, showSendToCloud: false, showAxisRangeEntryBoxes: false };
const shown = new Map();
let loading = null;

function plotly() {
  loading ??= new Promise((resolve, reject) => {
    const onerror = () => {
      loading = null;
      reject(new ApiError(0));
    };
    document.head.append(el("script", { src: document.body.dataset.plotly, onload: () => resolve(window.Plotly), onerror }));
  });
  return loading;
}

const token = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Plotly reads tags, entities and %{fields} in every label. */
const asText = (label) => label.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);

function colorOf(index) {
  const colors = token("series").split(/\s+/);
  return index == null ? token("quiet") : colors[index % colors.length];
}

export function swatch(index) {
  const dot = el("span.swatch");
  dot.style.background = colorOf(index);
  return dot;
}

/** For a chart that the page's HTML does not foresee. */
export function chartFigure(id, title, hint) {
  const caption = el("figcaption", el("h3", title), el("span.quiet", hint));
  return el("figure.card.chart.wide", { id }, caption, el("div.legend"), el("div.plot", { role: "img", "aria-label": title }), el("p.no-data.quiet"));
}

/**
 * `chart.series` is a list of `{name, color, x, y}`, with `color` an index, and optionally `key` (its entry in the
 * legend), `dashed`, `faint`, `dots` or `scatter`. Optional too: `chart.x` and `.y` (Plotly's axis settings), `.marks`
 * (`{step, kind, text}`, of the kinds restart and skipped), `.lines` (`{x, text}`), and `.empty`, said when it is.
 */
export async function draw(id, chart) {
  const Plotly = await plotly();
  const [figure, hidden] = [byId(id), shown.get(id)?.hidden ?? new Set()];
  const plot = figure.querySelector(".plot");
  const series = chart.series.filter((one) => one.x?.length);
  const marks = series.length ? (chart.marks ?? []) : [];
  shown.set(id, { chart, hidden });
  say(figure.querySelector(".no-data"), !series.length && (chart.empty ?? "Nothing yet."));
  plot.hidden = !series.length;
  fill(figure.querySelector(".legend"), chart.legend !== false && legend(id, series, marks));
  if (plot.hidden || !plot.offsetWidth) return;
  const isDense = series.some((one) => one.x.length > 300);
  const traces = series.filter((one) => !hidden.has(one.key ?? one.name)).map((one) => trace(one, isDense && !one.dashed && !one.dots));
  await Plotly.react(plot, [...traces, ...markTraces(marks)], layout(chart, series, marks), CONFIG);
}

function legend(id, series, marks) {
  const entries = new Map(series.map((one) => [one.key ?? one.name, one]));
  const entry = ([key, one]) => {
    const onclick = (event) => {
      const { chart, hidden } = shown.get(id);
      if (!hidden.delete(key)) hidden.add(key);
      event.currentTarget.setAttribute("aria-pressed", !hidden.has(key));
      draw(id, chart);
    };
    const pressed = String(!shown.get(id).hidden.has(key));
    return el("button", { type: "button", "aria-pressed": pressed, onclick }, swatch(one.color), el("span.clipped", one.label ?? one.name));
  };
  const kinds = Object.entries({ restart: "restart", skipped: "skipped step" });
  const used = kinds.filter(([kind]) => marks.some((mark) => mark.kind === kind));
  return [[...entries].map(entry), used.map(([kind, label]) => el("span", el(`span.swatch.${kind}`), label))];
}

function trace(one, isThin) {
  const color = colorOf(one.color);
  const isSparse = one.x.length === 1 || (one.dots && one.x.length <= 40);
  return {
    type: "scatter",
    mode: one.scatter ? "markers" : isSparse ? "lines+markers" : "lines",
    name: asText(one.name),
    x: one.x,
    y: one.y,
    cliponaxis: false,
    opacity: one.faint ? 0.35 : isThin ? 0.8 : 1,
    line: { color, width: isThin || one.faint ? 1 : 1.8, dash: one.dashed ? "5px,4px" : "solid" },
    marker: { color, size: one.scatter ? 12 : 5, line: { color: token("card"), width: one.scatter ? 1.5 : 0 } },
  };
}

/** Marks sit on an axis of their own, along the chart's top. */
function markTraces(marks) {
  if (!marks.length) return [];
  const color = marks.map((mark) => token(mark.kind === "skipped" ? "bad" : "quiet"));
  const size = marks.map((mark) => (mark.kind === "skipped" ? 8 : 1));
  const position = { x: marks.map((mark) => mark.step), y: marks.map(() => 1), yaxis: "y2", cliponaxis: false };
  const text = marks.map((mark) => asText(mark.text));
  const marker = { color, size, symbol: "triangle-down", opacity: 1, line: { width: 0 } };
  return [{ type: "scatter", mode: "markers", name: "", ...position, text, hoverinfo: "text", marker }];
}

function layout(chart, series, marks) {
  const [quiet, line] = [token("quiet"), token("line")];
  const font = { family: getComputedStyle(document.body).fontFamily, size: 11, color: quiet };
  const axis = { gridcolor: line, zeroline: false, zerolinecolor: token("edge"), nticks: 6, exponentformat: "SI" };
  const upright = (x) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: quiet, width: 1, dash: "dot" } });
  const caption = ({ x, text }) => ({ x, text, yref: "paper", y: 0, yanchor: "bottom", xanchor: "right", showarrow: false });
  const lines = chart.lines ?? [];
  const isScatter = series[0].scatter;
  const lastStep = Math.max(...series.map((one) => one.x.at(-1)));
  const steps = { showgrid: false, tickformat: ",d", hoverformat: ",d", tickprefix: "step ", showtickprefix: "first" };
  return {
    font,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: isScatter ? 60 : 48, r: 16, t: 10, b: isScatter ? 44 : 28 },
    showlegend: false,
    uirevision: "kept", // a zoom outlives new data
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must still scroll the page
    hovermode: isScatter ? "closest" : "x unified",
    hoverlabel: { bgcolor: token("card"), bordercolor: line, font: { ...font, color: token("ink") }, namelength: -1 },
    xaxis: { ...axis, ...(!isScatter && { ...steps, dtick: lastStep < 6 ? 1 : null, spikethickness: 1, spikecolor: line }), ...chart.x },
    yaxis: { ...axis, hoverformat: ".4~g", ticklabelstandoff: 4, ...chart.y },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    shapes: [...marks.filter((mark) => mark.kind === "restart").map((mark) => mark.step), ...lines.map(({ x }) => x)].map(upright),
    annotations: lines.map(caption),
  };
}

/** Draws them in order, and lets the page breathe between them. */
export async function drawAll(charts) {
  for (const [id, chart] of Object.entries(charts)) {
    await draw(id, chart);
    await new Promise((resolve) => setTimeout(resolve));
  }
}

export const points = (curve, scale = 1) => ({ x: curve?.steps, y: curve?.values.map((value) => value * scale) });

/** Loads Plotly while the data is on its way; `draw` tries again if it must. */
export const prepareCharts = () => plotly().catch(() => {});

darkness.addEventListener("change", () => shown.forEach(({ chart }, id) => draw(id, chart)));
