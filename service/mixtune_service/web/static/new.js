// A new job. The form and the YAML are two views of one draft; the service converts between them, and checks it.

import { get, jobPath, persistently, post, sleep } from "./api.js";
import { byId, el, fill, say } from "./dom.js";
import * as draft from "./draft.js";
import { lookUp } from "./files.js";
import { connectForm, showForm, showProblem, unfinished } from "./form.js";
import { errorsOf, findings } from "./inspection.js";
import { link } from "./status.js";

const TYPING_PAUSE_MS = 250;
const yaml = byId("yaml");
const newToken = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

let spec = {};
let problem = null;
let hasTried = false; // Until then, a form that is merely unfinished is not scolded.
let editedIn = "form";
let edits = 0;
let timer = null;
let inspected = null; // {settings, failed}
let busy = null; // what the page is waiting for
let idempotencyKey = newToken();

const settingsNow = () => JSON.stringify({ ...draft.ordered(spec), name: undefined });

function edited(where) {
  [editedIn, edits, idempotencyKey] = [where, edits + 1, newToken()];
  clearTimeout(timer);
  timer = setTimeout(synchronise, TYPING_PAUSE_MS);
}

function editInForm(change) {
  change(spec);
  edited("form");
  showForm(spec);
  showState();
}

/** Brings the view that was not edited up to date, and learns what is wrong with the draft. */
async function synchronise() {
  clearTimeout(timer);
  const [version, body] = [edits, editedIn === "yaml" ? yaml.value.trim() ? yaml.value : "{}" : draft.ordered(spec)];
  const answer = await persistently(() => post("/v1/specs", body)).catch((error) => ({ problem: unreadable(error) }));
  if (answer.spec) await lookUp(draft.sourcesOf(answer.spec).map((source) => source.path)).catch(() => {});
  if (version !== edits) return;
  problem = answer.problem;
  if (answer.spec && editedIn === "yaml") spec = answer.spec;
  else if (answer.spec) yaml.value = Object.keys(answer.spec).length ? answer.yaml : "";
  showForm(spec);
  showState();
}

function unreadable({ message, param }) {
  const line = Number([...message.matchAll(/line (\d+)/g)].at(-1)?.[1]) || null;
  return { message, param, line };
}

function showGutter(wrongLine) {
  const lines = Array.from({ length: yaml.value.split("\n").length }, (_, index) => index + 1);
  fill(byId("gutter"), lines.map((line) => el(line === wrongLine ? "div.wrong" : "div", line)));
  byId("gutter").scrollTop = yaml.scrollTop;
}

function showState() {
  const isMerelyUnfinished = !hasTried && editedIn === "form" && /^(model|sources|train\.steps)$/.test(problem?.param);
  const shown = isMerelyUnfinished ? null : problem;
  showProblem(shown);
  showGutter(shown?.line);
  fill(byId("yaml-error"), shown && `${shown.line ? `Line ${shown.line}: ` : ""}${shown.message}`);
  yaml.ariaInvalid = shown ? "true" : null;

  const isCurrent = inspected?.settings === settingsNow();
  const isReady = isCurrent && !inspected.failed;
  byId("findings").classList.toggle("outdated", Boolean(inspected) && !isCurrent);
  byId("start").classList.toggle("primary", isReady);
  byId("check").classList.toggle("primary", !isReady);
  byId("start").ariaDisabled = Boolean(busy) || (isCurrent && inspected.failed);
  byId("check").ariaDisabled = Boolean(busy);
  fill(byId("start"), isCurrent ? "Start job" : "Start unchecked");
  fill(byId("check"), inspected ? "Check again" : "Check the data");
  fill(byId("readiness"), busy ?? unfinished() ?? readiness(shown, isCurrent));
}

function readiness(shownProblem, isCurrent) {
  if (shownProblem) return "Mend the marked setting first.";
  if (!inspected) return "A check shows what would be trained, and takes no GPU.";
  if (!isCurrent) return "The job has changed since this check.";
  return inspected.failed ? "Mend the errors, and check again." : "Ready to start.";
}

/** Does what a button asks once the draft is whole and right; else leads to what is wrong. */
async function attempt(button, doing, action) {
  if (button.ariaDisabled === "true") return;
  [hasTried, busy] = [true, doing];
  say(byId("failure"), null);
  showState();
  try {
    await synchronise();
    if (problem) (showProblem(problem)?.querySelector("input, select") ?? yaml).focus();
    else if (!unfinished()) await action();
  } catch (error) {
    say(byId("failure"), error.message);
    byId("failure").scrollIntoView({ block: "center" });
  }
  busy = null;
  showState();
}

async function check() {
  const settings = settingsNow();
  let task = await post("/v1/inspections", spec);
  inspected = null;
  fill(byId("findings"), el("p.card.empty.quiet", "Reading the data as the run would. Large files take a few minutes."));
  byId("inspection").hidden = false;
  byId("inspection").scrollIntoView({ block: "nearest" });
  while (task.status === "queued" || task.status === "running") {
    await sleep(0.5);
    task = await persistently(() => get(`/v1/inspections/${task.id}`));
  }
  if (!task.result) return fill(byId("findings"), el("p.note.error", `The check failed. ${task.error}`));
  const source = (name) => draft.sourcesOf(spec).find((one) => one.name === name) ?? {};
  const pick = (name, role, column) => editInForm(() => draft.write(source(name), `columns.${role}`, column));
  inspected = { settings, failed: errorsOf(task.result).length > 0 };
  byId("findings").replaceChildren(...el("div", findings(task.result, (name) => source(name).columns, pick)).children);
  byId("inspection").focus({ preventScroll: true });
  byId("inspection").scrollIntoView();
}

async function start() {
  const job = await post("/v1/jobs", spec, { "Idempotency-Key": idempotencyKey });
  location.assign(`/jobs/${encodeURIComponent(job.id)}`);
}

async function begin() {
  const from = new URLSearchParams(location.search).get("from");
  if (from) {
    const job = await persistently(() => get(jobPath(from)));
    spec = job.spec;
    if (Object.keys(spec.model).join() === "path") spec.model = spec.model.path;
    fill(byId("origin"), "With the settings of ", link(job), ". It starts from the same model, not from that job's result.");
  }
  showForm(spec);
  showState();
  await synchronise();
  const earlier = await persistently(() => get("/v1/jobs?status=succeeded"));
  byId("models").append(...earlier.data.filter((job) => !job.output).map((job) => el("option", { value: `job:${job.id}` }, job.name)));
}

connectForm(editInForm);
yaml.addEventListener("input", () => {
  edited("yaml");
  showGutter(null);
});
yaml.addEventListener("scroll", () => (byId("gutter").scrollTop = yaml.scrollTop));
yaml.addEventListener("blur", () => editedIn === "yaml" && synchronise());
byId("check").addEventListener("click", () => attempt(byId("check"), "Checking…", check));
byId("start").addEventListener("click", () => attempt(byId("start"), "Starting…", start));
begin().catch((error) => say(byId("failure"), error.message));
