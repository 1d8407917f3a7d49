// What a job's tabs hold, other than the charts. Each is fetched only while it is open.

import { get, getText, jobPath, post } from "./api.js";
import { byId, el, fill, remarks, save, table } from "./dom.js";
import * as format from "./format.js";
import { downloadModel } from "./job_actions.js";

const LOG_CHARACTERS = 200_000;
const LOG_PAUSE_MS = 4000;

const empty = (message) => el("p.empty.quiet", message);
const elsewhere = (job, what) => job.output && `This run was started outside the service, which does not have its ${what}.`;
const fetched = {};

/** Calls `load` unless `panel` already shows this `version`. */
async function whenChanged(panel, version, load) {
  if (fetched[panel] === version) return;
  await load();
  fetched[panel] = version;
}

function notices(job, metrics) {
  const item = ({ level, message, step, time }) => {
    const place = format.listed(step != null && `Step ${format.count(step)}`, format.moment(time));
    return { level, place, message };
  };
  const items = metrics.notices.map(item).reverse();
  fill(byId("notices-panel"), items.length ? remarks(items) : empty("The run has had nothing to say."));
}

async function checkpoints(job, metrics, summary) {
  const page = await get(`${jobPath(job.id)}/checkpoints`);
  const names = job.spec.sources.map(({ name }) => name).filter((name) => metrics.sources[name]?.eval_loss);
  const row = ({ step, eval_losses, bytes, created_at }) => {
    const onclick = (event) => downloadModel(event.currentTarget, job.id, { step });
    return [
      el("th", el("div.titled", format.count(step), step === summary?.selected_step && el("span.badge.best", "Delivered"))),
      names.map((name) => el("td.figure", format.loss(eval_losses[name]))),
      el("td.figure", format.bytes(bytes)),
      el("td.figure", format.moment(created_at)),
      el("td.figure", el("button.plain", { type: "button", "aria-label": `Download step ${step}`, onclick }, "Download")),
    ];
  };
  const figures = [...names.map((name) => `Loss on ${name}`), "Size", "Saved", el("span.unseen", "Download")];
  const headings = ["Step", ...figures.map((heading) => el("th.figure", heading))];
  const none = elsewhere(job, "checkpoints") || "No checkpoint has been saved.";
  fill(byId("checkpoints-panel"), page.data.length ? table(headings, page.data.map(row)) : empty(none));
}

function logs(job) {
  const tick = job.status === "starting" || job.status === "running" ? Math.floor(Date.now() / LOG_PAUSE_MS) : job.status;
  return whenChanged("logs", `${job.attempts} ${tick}`, async () => {
    const [text, view] = [await getText(`${jobPath(job.id)}/logs`), byId("logs-text")];
    const follows = view.scrollTop + view.clientHeight >= view.scrollHeight - 8;
    const note = text.length > LOG_CHARACTERS ? "Only the end is shown." : "The output of all attempts.";
    fill(byId("logs-note"), text ? note : elsewhere(job, "output") || "There is no output yet.");
    fill(view, text.slice(-LOG_CHARACTERS).replace(/\x1b\[[0-9;]*m/g, ""));
    view.hidden = byId("save-logs").hidden = !text;
    if (follows) view.scrollTop = view.scrollHeight;
    byId("save-logs").onclick = () => save(new Blob([text]), `${job.id}.log`);
  });
}

function spec(job) {
  const withDefaults = byId("with-defaults").checked;
  return whenChanged("spec", JSON.stringify([withDefaults, job.status, job.spec]), async () => {
    const document = await (withDefaults ? get(`${jobPath(job.id)}/settings`) : post("/v1/specs", job.spec));
    fill(byId("spec-text"), document.yaml);
  });
}

function report(job) {
  return whenChanged("report", `${job.status} ${job.finished_at}`, async () => {
    let [html, absence] = [null, elsewhere(job, "report") || "The report is written when the job succeeds."];
    if (job.status === "succeeded" && !job.output) {
      html = await getText(`${jobPath(job.id)}/report`).catch((error) => {
        if (error.isPassing) throw error;
        absence = error.message;
      });
    }
    byId("report-bar").hidden = !html;
    byId("save-report").onclick = () => save(new Blob([html]), `${job.id}-report.html`);
    fill(byId("report-body"), html ? el("iframe", { sandbox: "", title: "The report", srcdoc: html }) : empty(absence));
  });
}

export const panels = { notices, checkpoints, logs, spec, report };
