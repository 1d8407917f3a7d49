// One evaluation: each model's scores on the same rows, and some of their answers.

import { get, jobPath, keepFresh, post, request } from "./api.js";
import { byId, el, fill, save, say, table } from "./dom.js";
import { describe, lookUp } from "./files.js";
import * as format from "./format.js";
import { isLowerBetter, measureChange, measureLabel, measureValue } from "./measures.js";
import { addressOf, badge, isFinished, nameOf, ownerOf, reasonOf } from "./status.js";

const id = decodeURIComponent(location.pathname.split("/").at(-1));
const path = `/v1/evaluations/${encodeURIComponent(id)}`;
let result = null;

async function refresh() {
  const job = await get(jobPath(id));
  if (job.kind !== "evaluation") return location.replace(addressOf(job));
  await lookUp([job.spec.data.path]);
  document.title = `${nameOf(job)} · mixtune`;
  fill(byId("name"), nameOf(job));
  fill(byId("status"), badge(job));
  fill(byId("about"), format.listed(describe(job.spec.data.path), `${ownerOf(job)}, ${format.ago(job.created_at)}`, job.name && job.id));
  byId("reason").classList.toggle("error", job.status === "failed");
  say(byId("reason"), reasonOf(job));
  byId("cancel").hidden = isFinished(job) || job.stopping === "cancel";
  byId("resume").hidden = !["failed", "paused"].includes(job.status);
  byId("logs").hidden = job.status !== "failed";
  byId("predictions").hidden = job.status !== "succeeded";
  byId("evaluation").hidden = false;
  if (job.status === "succeeded" && !result) {
    result = await get(`${path}/result`);
    fill(byId("result"), sections(result));
  }
}

function sections({ rows, rows_available, repeated_rows, models, notes, examples }) {
  const which = rows < rows_available ? `a random ${format.count(rows)} of ${format.counted(rows_available, "row")}` : `all ${format.counted(rows, "row")}`;
  const hint = "95% intervals. Changes are against the first model.";
  const hasClean = Object.keys(models[0].clean_scores).length > 0;
  return [
    card(`On ${which}`, hint, scores(models, "scores")),
    hasClean && card(`On the ${format.count(rows - repeated_rows)} that no job has trained on`, null, scores(models, "clean_scores")),
    notes.length > 0 && el("p.note", notes.join("\n")),
    card("Answers", examples.length < rows && `${format.counted(examples.length, "row")}, those where the models differ first`, answers(models, examples)),
  ];
}

function card(title, hint, content) {
  const heading = el("div.toolbar", el("h2", title), el("span.hint", hint));
  return el("section.card.flush", heading, el("div.scrolls.by-model", { tabindex: 0, role: "group", "aria-label": title }, content));
}

function scores(models, key) {
  const names = [...new Set(models.flatMap((model) => Object.keys(model[key])))];
  const row = (model) => [el("th", { scope: "row" }, el("strong", model.name)), names.map((name) => el("td", score(name, model[key][name])))];
  return table(["Model", ...names.map(measureLabel)], models.map(row));
}

function score(name, one) {
  if (!one) return "–";
  const between = (ends, show) => ends?.map((end) => show(name, end)).join(" to ");
  const [low, high] = one.difference_interval ?? [0, 0];
  const tone = low <= 0 && high >= 0 ? "quiet" : low > 0 !== isLowerBetter(name) ? "good" : "bad";
  const spread = one.difference_interval && ` (${between(one.difference_interval, measureChange)})`;
  return [
    el("p", el("strong", measureValue(name, one.value)), " ", el("span.hint", between(one.interval, measureValue))),
    one.difference != null && el(`p.change.${tone}`, measureChange(name, one.difference), spread),
  ];
}

function answers(models, examples) {
  const row = ({ origin, prompt, reference, answers: given, repeat }) => [
    el("td.said", prompt, el("p.hint", format.listed(origin, repeat && "trained on"))),
    el("td.said", reference),
    models.map(({ name }) => el(given[name] === reference ? "td.said.good" : "td.said", given[name] || el("span.quiet", "(empty)"))),
  ];
  return table(["Question", "Reference", ...models.map(({ name }) => name)], examples.map(row));
}

function on(name, action) {
  byId(name).addEventListener("click", () => action().then(() => say(byId("refusal"), null), (error) => say(byId("refusal"), error.message)));
}

const download = async (address, filename) => save(await (await request(address, { patient: true })).blob(), filename);

const refreshSoon = keepFresh(refresh, () => (result ? 30 : 1.5));
for (const name of ["cancel", "resume"]) on(name, () => post(`${jobPath(id)}/${name}`).then(refreshSoon));
on("logs", () => download(`${jobPath(id)}/logs`, `${id}.log`));
on("predictions", () => download(`${path}/predictions`, `${id}.jsonl`));
