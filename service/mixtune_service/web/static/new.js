// A new job: shows the draft, and checks or starts it.

import { get, jobPath, optional, persistently, post, sleep } from "./api.js";
import { byId, el, fill, say } from "./dom.js";
import { currentSpec, draft, edit, isSettled, setText, settled, startOver, update, whenChanged } from "./draft.js";
import { referenceTo } from "./edits.js";
import { connectForm, showForm, showProblems } from "./form.js";
import { errorsOf, findings, showPicks } from "./inspection.js";
import { sourcesOf } from "./settings.js";
import { link, sentence } from "./status.js";
import { connectUploads } from "./uploads.js";

const yaml = byId("yaml");

let hasTried = false; // Until then, a job that is merely unfinished is not scolded.
let busy = null; // what the page is waiting for
let verdict = null; // of the draft's inspection: "passed" or "failed"

const settingsOf = (spec) => JSON.stringify({ ...spec, name: undefined });
const sourceNamed = (spec, name) => sourcesOf(spec).find((source) => source.name === name);

function problemsToShow(spec) {
  const { problems, unreadable } = draft.reading;
  const hasNoData = sourcesOf(spec).every((source) => source.replay || source.weight === 0);
  const isUnfinished = ({ param }) => (param === "model" && !spec.model) || (param === "sources" && hasNoData) || (param === "train.steps" && hasNoData && !spec.train?.steps);
  return unreadable ? [unreadable] : problems.filter((problem) => hasTried || !isUnfinished(problem));
}

function showText(problems) {
  if (yaml.value !== draft.text) {
    const { selectionStart, selectionEnd } = yaml;
    yaml.value = draft.text;
    yaml.setSelectionRange(selectionStart, selectionEnd);
  }
  // Typing into a text that is about to be replaced would be lost.
  yaml.readOnly = draft.edits.length > 0 && draft.reading.text === draft.text && !draft.reading.unreadable;
  yaml.ariaInvalid = problems.length ? "true" : null;
  const wrongLines = new Set(problems.map(({ line }) => line));
  fill(byId("gutter"), draft.text.split("\n").map((_, index) => el(wrongLines.has(index + 1) ? "div.wrong" : "div", index + 1)));
  byId("gutter").scrollTop = yaml.scrollTop;
  const located = ({ line, message }) => (message.startsWith("line ") ? sentence(message) : line ? `Line ${line}: ${message}` : message);
  fill(byId("yaml-error"), problems.map((problem) => el("p", located(problem))));
}

function show() {
  const spec = currentSpec();
  const [problems, isUnreadable] = [problemsToShow(spec), Boolean(draft.reading.unreadable)];
  showForm(spec);
  showProblems(isUnreadable ? [] : problems);
  showText(problems);
  showPicks(byId("findings"), (name) => sourceNamed(spec, name));
  byId("editor").ariaBusy = !isSettled();
  byId("form").disabled = isUnreadable;
  byId("form").classList.toggle("waiting", isUnreadable);
  byId("start-over").hidden = !draft.text;
  say(byId("started"), draft.startedJob && ["This was started as ", link(draft.startedJob), ". Change a setting to start another job."]);

  const isCurrent = verdict && !isUnreadable && draft.inspection?.settings === settingsOf(spec);
  const isReady = isCurrent && verdict === "passed";
  byId("findings").classList.toggle("outdated", Boolean(verdict) && !isCurrent);
  byId("start").classList.toggle("primary", Boolean(isReady));
  byId("check").classList.toggle("primary", !isReady);
  byId("start").ariaDisabled = Boolean(busy || draft.startedJob || (isCurrent && !isReady));
  byId("check").ariaDisabled = Boolean(busy);
  fill(byId("start"), isCurrent ? "Start job" : "Start unchecked");
  fill(byId("check"), verdict ? "Check again" : "Check the data");
  fill(byId("readiness"), busy ?? readiness(problems, isCurrent));
}

function readiness(problems, isCurrent) {
  if (draft.uploading.length) return "A file is still being uploaded.";
  if (draft.reading.unreadable) return "The form waits until the YAML can be read.";
  if (problems.length) return `Mend the marked setting${problems.length > 1 ? "s" : ""} first.`;
  if (!verdict) return "A check shows what would be trained, and takes no GPU.";
  if (!isCurrent) return "The job has changed since this check.";
  return verdict === "failed" ? "Mend the errors, and check again." : "Ready to start.";
}

async function whileBusy(doing, action) {
  busy = doing;
  say(byId("failure"), null);
  show();
  try {
    await action();
  } catch (error) {
    say(byId("failure"), error.message);
    byId("failure").scrollIntoView({ block: "center" });
  }
  busy = null;
  show();
}

/** Does what a button asks once the draft is whole and right; else leads to what is wrong. */
function attempt(button, doing, action) {
  if (button.ariaDisabled === "true") return;
  hasTried = true;
  return whileBusy(doing, async () => {
    await settled();
    const { problems, unreadable } = draft.reading;
    if (unreadable || problems.length) (showProblems(problems)?.querySelector("input, select") ?? yaml).focus();
    else if (!draft.uploading.length) await action();
  });
}

async function check() {
  const settings = settingsOf(draft.reading.spec);
  const { id } = await post("/v1/inspections", draft.text);
  update({ inspection: { id, settings } });
  await showInspection(() => byId("inspection").scrollIntoView({ block: "nearest" }));
  byId("inspection").focus({ preventScroll: true });
  byId("inspection").scrollIntoView();
}

async function showInspection(onWaiting) {
  const ask = () => persistently(() => optional(get(`/v1/inspections/${draft.inspection.id}`)));
  verdict = null;
  fill(byId("findings"), el("p.card.empty.quiet", "Reading the data as the run would. Large files take a few minutes."));
  byId("inspection").hidden = false;
  onWaiting?.();
  let task;
  while (["queued", "running"].includes((task = await ask())?.status)) await sleep(0.3);
  byId("inspection").hidden = !task;
  if (!task?.result) return fill(byId("findings"), task && el("p.note.error", `The check failed. ${task.error}`));
  verdict = errorsOf(task.result).length ? "failed" : "passed";
  byId("findings").replaceChildren(...el("div", findings(task.result, pick)).children);
}

function pick(name, key, value) {
  const spec = currentSpec();
  const source = sourceNamed(spec, name);
  if (source) edit({ kind: "sourceSetting", source: referenceTo(spec, source), key, value });
}

async function start() {
  const { text, idempotencyKey } = draft;
  byId("editor").inert = true;
  const job = await post("/v1/jobs", text, { "Idempotency-Key": idempotencyKey }).catch((error) => {
    byId("editor").inert = false;
    throw error;
  });
  update({ startedJob: { id: job.id, name: job.name } });
  location.assign(job.sweep ? `/compare?sweep=${encodeURIComponent(job.sweep)}` : `/jobs/${encodeURIComponent(job.id)}`);
}

/** "faq" is followed by "faq (2)", or by the next number that no recent job has. */
function nextName(name, jobs) {
  const stem = name.replace(/ \(\d+\)$/, "").slice(0, 190);
  const taken = new Set([name, ...jobs.map((job) => job.name)]);
  for (let number = 2; ; number++) if (!taken.has(`${stem} (${number})`)) return `${stem} (${number})`;
}

async function copyFrom(id, jobs) {
  const job = await persistently(() => get(jobPath(id)));
  fill(byId("origin"), "With the settings of ", link(job), ". It starts from the same model, not from that job's result.");
  if (draft.text || draft.edits.length) return;
  const spec = { ...job.spec, ...(job.name && { name: nextName(job.name, jobs) }) };
  if (Object.keys(spec.model).join() === "path") spec.model = spec.model.path;
  setText((await persistently(() => post("/v1/specs", spec))).yaml);
}

async function goOnFrom(id) {
  const [job, { yaml }] = await persistently(() => Promise.all([get(jobPath(id)), get(`${jobPath(id)}/further`)]));
  fill(byId("origin"), "Starts from the model of ", link(job), ". Add the new data: the report will show whether the earlier task was kept.");
  if (!draft.text && !draft.edits.length) setText(yaml);
}

async function begin() {
  const [from, further] = ["from", "further"].map((name) => new URLSearchParams(location.search).get(name));
  const recent = (query) => persistently(() => get(`/v1/jobs?${query}`)).then((page) => page.data);
  if (from || further) {
    byId("editor").inert = true;
    await (from ? copyFrom(from, await recent("limit=100")) : goOnFrom(further)).finally(() => (byId("editor").inert = false));
  }
  settled();
  if (draft.inspection) whileBusy("Checking…", showInspection);
  const results = (await recent("status=succeeded")).filter((job) => !job.output);
  byId("models").append(...results.map((job) => el("option", { value: `job:${job.id}` }, job.name)));
}

whenChanged(show);
connectForm();
connectUploads();
yaml.addEventListener("input", () => setText(yaml.value));
yaml.addEventListener("scroll", () => (byId("gutter").scrollTop = yaml.scrollTop));
byId("check").addEventListener("click", () => attempt(byId("check"), "Checking…", check));
byId("start").addEventListener("click", () => attempt(byId("start"), "Starting…", start));
byId("start-over").addEventListener("click", () => byId("start-over-dialog").showModal());
byId("keep").addEventListener("click", () => byId("start-over-dialog").close());
byId("confirm-start-over").addEventListener("click", startOver);
// A page that the browser kept alive for Back would show, and then store, an older draft than the stored one.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
begin().catch((error) => say(byId("failure"), error.message));
