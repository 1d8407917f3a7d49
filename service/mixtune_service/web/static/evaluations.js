// The form for a new evaluation, and the team's earlier ones.

import { get, jobPath, keepFresh, optional, persistently, post, upload } from "./api.js";
import { byId, el, fill, say, table } from "./dom.js";
import { describe, lookUp } from "./files.js";
import * as format from "./format.js";
import { badge, link, nameOf, ownerOf, reasonOf } from "./status.js";

const PAGE_SIZE = 20;
const models = [];
const uploaded = new WeakMap();
let limit = PAGE_SIZE;

async function add(...added) {
  for (const model of added) if (model.path && !models.some((one) => one.path === model.path)) models.push(model);
  await lookUp(models.map((one) => one.path));
  showModels();
}

function showModels() {
  const remove = (model) => () => {
    models.splice(models.indexOf(model), 1);
    showModels();
  };
  const item = (model) => {
    const name = describe(model.path);
    return el("li", el("span.clipped", name), el("button.plain", { type: "button", "aria-label": `Remove ${name}`, onclick: remove(model) }, "Remove"));
  };
  byId("models").replaceChildren(...models.map(item));
}

function addTyped() {
  const path = byId("model").value.trim();
  byId("model").value = "";
  return add({ path });
}

async function start(event) {
  event.preventDefault();
  if (byId("start").ariaDisabled === "true") return;
  byId("start").ariaDisabled = "true";
  say(byId("refusal"), null);
  try {
    await addTyped();
    if (!models.length) throw new Error("Add at least one model.");
    const [file] = byId("data").files;
    const show = (fraction) => fill(byId("doing"), `Uploading: ${format.percent(fraction)}`);
    if (!uploaded.has(file)) uploaded.set(file, await upload(file, show));
    const numbers = ["rows", "shots"].filter((key) => byId(key).value).map((key) => [key, Number(byId(key).value)]);
    const name = byId("name").value.trim() || file.name.slice(0, 200);
    const job = await post("/v1/evaluations", { name, models, data: uploaded.get(file).id, ...Object.fromEntries(numbers) });
    location.assign(`/evaluations/${encodeURIComponent(job.id)}`);
  } catch (error) {
    say(byId("refusal"), error.message);
  }
  byId("start").ariaDisabled = null;
  fill(byId("doing"));
}

async function refresh() {
  const page = await get(`/v1/jobs?kind=evaluation&limit=${limit}`);
  const paths = (job) => job.spec.models.map((model) => model.path ?? model.factory);
  await lookUp(page.data.flatMap(paths));
  const row = (job) => [
    el("td", link(job), el("p.hint", paths(job).map(describe).join(", "))),
    el("td", badge(job), el("p.why.quiet", reasonOf(job))),
    el("td", format.ago(job.created_at), el("p.hint", ownerOf(job))),
  ];
  fill(byId("listing"), table(["Evaluation", "Status", "Submitted"], page.data.map(row)));
  byId("listing").hidden = !page.data.length;
  byId("more").hidden = !page.has_more || limit >= 1000;
}

/** A job that is named in the address comes with its base, which is what it has to beat. */
async function offerJobs() {
  const { data } = await persistently(() => get("/v1/jobs?status=succeeded&limit=200"));
  byId("tuned").append(...data.filter((job) => !job.output).map((job) => el("option", { value: `job:${job.id}` }, nameOf(job))));
  const id = new URLSearchParams(location.search).get("job");
  const job = id && (await optional(get(jobPath(id))));
  if (job?.kind === "training") await add({ ...job.spec.model, new_tokens: undefined }, { path: `job:${job.id}` });
}

const refreshSoon = keepFresh(refresh, () => 3);
offerJobs().catch((error) => say(byId("failure"), error.message));
byId("ask").addEventListener("submit", start);
byId("add").addEventListener("click", addTyped);
byId("model").addEventListener("keydown", (event) => event.key === "Enter" && (event.preventDefault(), addTyped()));
byId("tuned").addEventListener("change", ({ target }) => {
  add({ path: target.value });
  target.value = "";
});
byId("more").addEventListener("click", () => {
  limit = Math.min(2 * limit, 1000);
  refreshSoon();
});
