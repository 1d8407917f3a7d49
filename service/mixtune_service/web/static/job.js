// One job, live.

import { get, jobPath, keepFresh } from "./api.js";
import { prepareCharts } from "./chart.js";
import { byId, el, fill, say, tile } from "./dom.js";
import { lookUp } from "./files.js";
import * as format from "./format.js";
import { connectActions, showActions } from "./job_actions.js";
import { connectExports } from "./job_export.js";
import { showCharts } from "./job_charts.js";
import { panels } from "./job_panels.js";
import { showPlayground } from "./job_playground.js";
import { beforeAndAfter, heldOutMeasures, measureLabel, measureValue } from "./measures.js";
import { outcome, summaryOf } from "./outcome.js";
import { addressOf, badge, isActive, modelOf, nameOf, ownerOf, placeInQueue, progressBar, reasonOf, sweepLink, timeLeft } from "./status.js";
import { connectTabs } from "./tabs.js";

const id = decodeURIComponent(location.pathname.split("/").at(-1));
let isBusy = true;

async function refresh() {
  const asked = get(jobPath(id)).then(async (job) => {
    if (job.kind === "evaluation") await new Promise(() => location.replace(addressOf(job)));
    await lookUp([job.spec.model.path]);
    return job;
  });
  asked.then(showHeading, () => {}); // A long run's curves take a moment the first time.
  const [job, metrics] = await Promise.all([asked, get(`${jobPath(id)}/metrics`)]);
  const summary = await summaryOf(job);
  isBusy = isActive(job) || job.status === "queued";
  showReason(job, summary);
  fill(byId("figures"), job.step > 0 && figures(job, metrics, summary));
  fill(byId("measures"), heldOutMeasures(job, summary, metrics).map(measureTile));
  const counter = byId("notices-tab").querySelector(".count");
  fill(counter, metrics.notices.length || null);
  counter.classList.toggle("warning", metrics.notices.some(({ level }) => level === "warning"));
  await { charts: showCharts, playground: showPlayground, ...panels }[openTab()](job, metrics, summary);
}

function showHeading(job) {
  document.title = `${nameOf(job)} · mixtune`;
  fill(byId("name"), nameOf(job));
  fill(byId("status"), badge(job));
  fill(byId("about"), format.listed(modelOf(job), `${ownerOf(job)}, ${format.ago(job.created_at)}`, job.name && job.id, job.output), job.sweep && [" · ", sweepLink(job)]);
  showActions(job);
  byId("job").hidden = false;
}

function showReason(job, summary) {
  const tone = { failed: "error", succeeded: job.reason ? "warning" : "" }[job.status] ?? "";
  byId("reason").className = `note ${tone}`;
  say(byId("reason"), summary?.verdict ?? [placeInQueue(job), reasonOf(job)].filter(Boolean).join("\n"));
}

function median(values) {
  return values?.toSorted((one, other) => one - other)[values.length >> 1];
}

const isEarlierTask = (job, name) => job.spec.model.path?.startsWith("job:") && !job.spec.sources.find((source) => source.name === name).replay;

function figures(job, metrics, summary) {
  const { learned, forgot, budget, overBudget } = outcome(job, summary, metrics);
  const losses = ({ name, before, after }) => `${name}: ${format.loss(before)} → ${format.loss(after)}`;
  const limit = budget && `${overBudget ? "over" : "inside"} the ${Number((budget * 100).toPrecision(6))}% budget`;
  const unmeasured = (general) => (!summary && general ? "after the next evaluation" : "no rows are held out");
  const hasGeneral = job.spec.sources.some((source) => source.replay || source.weight === 0);
  const speed = summary?.tokens_per_second ?? median(metrics.curves.tokens_per_second?.values.slice(-15));
  const memory = summary?.peak_memory_bytes ?? metrics.curves.peak_memory_bytes?.values.at(-1);
  const isEvaluated = Object.values(metrics.sources).some((curves) => curves.eval_loss);
  return [
    summary ? trainedTile(summary) : progressTile(job, metrics),
    learned
      ? tile("Loss on your data", el(learned.change < 0 ? "span.good" : "span.bad", format.change(learned.change)), losses(learned))
      : tile("Loss on your data", "–", unmeasured(isEvaluated)),
    forgot
      ? tile(isEarlierTask(job, forgot.name) ? "Loss on the earlier task" : "Loss on general data", el(overBudget ? "span.bad" : "span", format.change(forgot.change)), losses(forgot), el("p", limit))
      : tile("Loss on general data", "–", hasGeneral ? unmeasured(isEvaluated) : "not measured: no general corpus"),
    tile("Tokens a second", format.count(speed), memory ? `${format.bytes(memory)} at the peak` : null),
  ];
}

function measureTile(measure) {
  const { source, name, interval, rows, sampled_from } = measure;
  const size = rows ? `${format.count(rows)}${sampled_from ? ` of ${format.count(sampled_from)}` : ""} ` : "";
  const change = interval && `change: ${interval.map((end) => measureValue(name, end)).join(" to ")} (95% interval)`;
  return tile(measureLabel(name), beforeAndAfter(measure), `${size}held-out rows of ${source}`, el("p", change));
}

function progressTile(job, metrics) {
  const isExact = job.spec.train?.steps === metrics.total_steps;
  const total = metrics.total_steps >= job.step ? ` of ${isExact ? "" : "about "}${format.count(metrics.total_steps)}` : "";
  const value = format.listed(format.percent(job.progress), timeLeft(job));
  return tile("Progress", value, progressBar(job), `step ${format.count(job.step)}${total}`);
}

function trainedTile(summary) {
  const delivered = summary.selected_step != null && `step ${format.count(summary.selected_step)} was delivered`;
  const cost = `${format.compact(summary.tokens)} tokens in ${format.duration(summary.seconds)}`;
  return tile("Trained", format.counted(summary.steps, "step"), cost, el("p", delivered));
}

const openTab = connectTabs(() => refreshSoon());
if (openTab() === "charts") prepareCharts();
const refreshSoon = keepFresh(refresh, () => (isBusy ? 1.5 : 5));
connectActions(id, refreshSoon);
connectExports(id);
byId("with-defaults").addEventListener("change", refreshSoon);
