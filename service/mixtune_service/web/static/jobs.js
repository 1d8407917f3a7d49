// The list of jobs, and the cluster's devices.

import { get, keepFresh } from "./api.js";
import { byId, el, fill, tile } from "./dom.js";
import { lookUp } from "./files.js";
import * as format from "./format.js";
import { beforeAndAfter, heldOutMeasures, leadOf, measureLabel } from "./measures.js";
import { outcome, summaryOf } from "./outcome.js";
import { badge, link, modelOf, ownerOf, placeInQueue, progressBar, reasonOf, sweepLink, timeLeft } from "./status.js";

const PAGE_SIZE = 20;
const MOST_COMPARED = 20;

const chosen = new Set();
const rows = new Map();
const cursors = []; // the last id of each newer page
let lastId = null;

function query() {
  const parameters = new URLSearchParams({ limit: PAGE_SIZE });
  if (byId("status").value) parameters.set("status", byId("status").value);
  if (cursors.length) parameters.set("after", cursors.at(-1));
  return parameters.toString();
}

async function refreshJobs() {
  const asked = query();
  const page = await get(`/v1/jobs?${asked}`).catch((error) => {
    if (error.status !== 404 || !cursors.pop()) throw error; // the job that the page began after has been deleted
  });
  const summaries = await Promise.all(page?.data.map(summaryOf) ?? []);
  await lookUp(page?.data.map((job) => job.spec.model.path) ?? []);
  if (asked !== query()) return refreshJobs();
  const isUnused = !page.data.length && !byId("status").value && !cursors.length;
  byId("welcome").hidden = !isUnused;
  byId("listing").hidden = isUnused;
  byId("no-match").hidden = page.data.length > 0;
  byId("paging").hidden = !page.has_more && !cursors.length;
  byId("newer").disabled = !cursors.length;
  byId("older").disabled = !page.has_more;
  lastId = page.data.at(-1)?.id;
  placeRows(page.data.map((job, index) => row(job, summaries[index])));
}

/** Moves no row that stays, since that would take the focus from it. */
function placeRows(wanted) {
  const body = byId("rows");
  for (const old of [...body.children]) if (!wanted.includes(old)) old.remove();
  wanted.forEach((one, index) => body.children[index] === one || body.insertBefore(one, body.children[index] ?? null));
}

function row(job, summary) {
  if (!rows.has(job.id)) rows.set(job.id, el("tr", Array.from({ length: 5 }, () => el("td"))));
  const [choice, name, status, progress, submitted] = rows.get(job.id).children;
  const onchange = (event) => choose(job.id, event.target.checked);
  fill(choice, el("input", { type: "checkbox", "aria-label": `Compare ${job.name ?? job.id}`, onchange }));
  fill(name, el("p.clipped", link(job)), el("p.hint.clipped", job.sweep && [sweepLink(job), " · "], modelOf(job)));
  fill(status, badge(job));
  fill(progress, job.status === "succeeded" ? result(job, summary) : course(job));
  fill(submitted, el("p", { title: format.moment(job.created_at) }, format.ago(job.created_at)), el("p.hint.clipped", ownerOf(job)));
  return rows.get(job.id);
}

function course(job) {
  const figures = format.listed(format.percent(job.progress), `step ${format.count(job.step)}`, timeLeft(job));
  return [
    job.step > 0 && job.status !== "failed" && [progressBar(job), el("p.hint", figures)],
    job.queue_position && el("p", placeInQueue(job)),
    job.reason && el(`p.why.${job.status === "failed" ? "bad" : "quiet"}`, { title: job.reason }, reasonOf(job)),
  ];
}

function result(job, summary) {
  const { learned, forgot, overBudget } = outcome(job, summary);
  if (!learned) return el("p.hint", `${format.counted(job.step, "step")}, with no held-out rows`);
  const general = forgot ? `${format.change(forgot.change)} on general data` : "forgetting not measured";
  const lead = leadOf(job, heldOutMeasures(job, summary));
  return [
    lead ? el("p", `${measureLabel(lead.name)} `, beforeAndAfter(lead)) : el("p", el("strong", format.change(learned.change)), " held-out loss"),
    el(overBudget ? "p.hint.bad" : "p.hint", general, overBudget && ", over its budget"),
  ];
}

function choose(id, isChosen) {
  if (isChosen) chosen.add(id);
  else chosen.delete(id);
  showChosen();
}

function showChosen() {
  const tooMany = chosen.size > MOST_COMPARED;
  byId("chosen").textContent = tooMany ? `At most ${MOST_COMPARED}` : chosen.size ? `${chosen.size} chosen` : "Tick two or more";
  byId("compare").disabled = chosen.size < 2 || tooMany;
}

function poolTile(pool) {
  const growth = pool.limit === null ? "can grow" : pool.limit > pool.total && `can grow to ${pool.limit}`;
  return tile(
    pool.accelerator ?? (pool.kind === "gpu" ? "GPUs" : "CPU workers"),
    `${pool.free} of ${pool.total} free`,
    el("progress", { value: pool.used, max: pool.total || 1, "aria-label": "In use" }),
    format.listed(`${pool.used} in use`, growth),
  );
}

async function refreshCluster() {
  try {
    const cluster = await get("/v1/cluster");
    const load = [tile("Running", cluster.active_jobs, "jobs of all teams"), tile("Waiting", cluster.queued_jobs, "jobs in the queue")];
    fill(byId("cluster"), cluster.devices.map(poolTile), load);
  } catch (error) {
    if (error.status !== 503) throw error;
    fill(byId("cluster"), el("p.note.warning", `${error.message} Jobs wait in the queue meanwhile.`));
  }
}

const wanted = new URLSearchParams(location.search).get("status");
byId("status").value = [...byId("status").options].some((option) => option.value === wanted) ? wanted : "";
showChosen();
const refreshSoon = keepFresh(refreshJobs, () => 2);
keepFresh(refreshCluster, () => 5, el("p"));

byId("status").addEventListener("change", ({ target }) => {
  cursors.length = 0;
  history.replaceState(null, "", target.value ? `?status=${target.value}` : "/");
  refreshSoon();
});
byId("older").addEventListener("click", () => {
  if (cursors.at(-1) !== lastId) cursors.push(lastId);
  refreshSoon();
});
byId("newer").addEventListener("click", () => {
  cursors.pop();
  refreshSoon();
});
byId("compare").addEventListener("click", () => location.assign(`/compare?jobs=${[...chosen].map(encodeURIComponent).join(",")}`));
