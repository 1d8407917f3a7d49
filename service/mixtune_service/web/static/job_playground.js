// One conversation, answered by two models side by side. Each side goes on from its own answers, as corrected.

import { get, jobPath } from "./api.js";
import { streamAnswer } from "./chat.js";
import { connectCorrections } from "./corrections.js";
import { byId, el, fill, say } from "./dom.js";
import * as format from "./format.js";

const choices = [byId("left-model"), byId("right-model")];
const ENDINGS = { length: "Cut off at the longest answer.", stopped: "Stopped." };

let turns = []; // each {question, answers}, with an answer {text} for each side
let answering = null; // an AbortController
let listedFor = null;
let otherResults;
let keepCorrection;

/** Of an id like job:job-1@20. */
function labelOf({ id, job_id, job_name }, job) {
  const step = id.split("@")[1];
  const part = step === undefined ? "tuned" : step === "0" ? "base" : `step ${format.count(Number(step))}`;
  return job_id === job.id ? `This job: ${part}` : `${job_name ?? job_id}: ${part}`;
}

async function listModels(job) {
  otherResults ??= (await get("/v1/models")).data.filter(({ id, job_id }) => job_id !== job.id && id === `job:${job_id}`);
  const steps = (await get(`${jobPath(job.id)}/checkpoints`)).data.map(({ step }) => `@${step}`);
  // The list has only the latest jobs.
  const ends = job.output ? [] : [...(job.status === "succeeded" ? [""] : []), ...steps];
  const own = (ends.length ? [...new Set([...ends, "@0"])] : []).map((end) => ({ id: `job:${job.id}${end}`, job_id: job.id }));
  const models = [...own, ...otherResults];
  choices.forEach((choice, side) => {
    const wanted = [choice.dataset.chosen, own.at(side ? 0 : -1)?.id].find((id) => models.some((model) => model.id === id));
    fill(choice, models.map((model) => el("option", { value: model.id }, labelOf(model, job))));
    choice.value = wanted;
  });
  byId("playground").hidden = !own.length;
  const none = job.output ? "This run was started outside the service, which does not have its model." : "A model can be tried once the job has saved a checkpoint.";
  say(byId("no-playground"), !own.length && none);
}

export async function showPlayground(job) {
  keepCorrection ??= connect(job.id);
  const version = `${job.status} ${job.step}`;
  if (listedFor !== version) await listModels(job);
  listedFor = version;
}

function connect(jobId) {
  for (const choice of choices) choice.addEventListener("change", () => (choice.dataset.chosen = choice.value));
  byId("playground").addEventListener("submit", (event) => (event.preventDefault(), send()));
  byId("message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("playground").requestSubmit();
  });
  byId("stop-answers").addEventListener("click", () => answering?.abort());
  byId("new-conversation").addEventListener("click", () => {
    answering?.abort();
    turns = [];
    byId("turns").replaceChildren();
    byId("message").focus();
  });
  return connectCorrections(jobId);
}

/** A turn that this side did not answer is left out, since templates want the speakers to take turns. */
function messagesOf(side, question) {
  const system = byId("system-prompt").value.trim();
  const earlier = turns.filter(({ answers }) => answers[side].text.trim());
  return [
    ...(system ? [{ role: "system", content: system }] : []),
    ...earlier.flatMap((turn) => [{ role: "user", content: turn.question }, { role: "assistant", content: turn.answers[side].text }]),
    { role: "user", content: question },
  ];
}

async function send() {
  const question = byId("message").value.toWellFormed();
  if (answering || !question.trim()) return;
  const answers = choices.map((_, side) => ({ asked: messagesOf(side, question), text: "" }));
  const views = choices.map((choice) => answerView(choice.selectedOptions[0].text));
  turns.push({ question, answers });
  byId("turns").append(el("li", el("p.question", question), el("div.sides", views.map(({ card }) => card))));
  byId("message").value = "";
  byId("composer").scrollIntoView({ block: "nearest" });
  setAnswering(new AbortController());
  await Promise.all(answers.map((answer, side) => ask(choices[side].value, answer, views[side], answering.signal)));
  setAnswering(null);
  byId("message").focus({ preventScroll: true });
}

function setAnswering(controller) {
  const hadFocus = [byId("send"), byId("stop-answers")].includes(document.activeElement);
  answering = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop-answers").hidden = !controller;
  byId("turns").ariaBusy = Boolean(controller);
  if (hadFocus) byId("message").focus({ preventScroll: true });
}

function answerView(label) {
  const [text, remark, correct] = [el("p.said"), el("p.hint", "…"), el("button.plain.push", { type: "button", hidden: "" }, "Correct it")];
  return { text, remark, correct, card: el("div.card.answer", el("div.titled", el("span.hint", label), correct), text, remark) };
}

async function ask(model, answer, view, signal) {
  const limit = byId("max-tokens").valueAsNumber || undefined;
  const body = { model, messages: answer.asked, temperature: byId("temperature").valueAsNumber || 0, max_completion_tokens: limit };
  const onText = (piece) => {
    answer.text += piece;
    view.text.append(piece);
    say(view.remark, !answer.text && "…");
  };
  try {
    say(view.remark, ENDINGS[await streamAnswer(body, { signal, onText, onWait: (why) => say(view.remark, why) })]);
  } catch (error) {
    view.remark.classList.toggle("bad", !signal.aborted);
    say(view.remark, signal.aborted ? ENDINGS.stopped : error.message);
    if (!answer.text) return;
  }
  const said = { id: crypto.getRandomValues(new Uint32Array(2)).join("-"), asked: answer.asked, wrong: answer.text.trim() };
  view.correct.hidden = false;
  view.correct.addEventListener("click", () => openEditor(answer, said, view));
}

function openEditor(answer, said, view) {
  const field = el("textarea", { rows: 5, "aria-label": "The right answer" }, answer.text.trim());
  const close = () => {
    editor.remove();
    view.text.hidden = view.correct.hidden = false;
    view.correct.focus();
  };
  const keep = () => {
    const right = field.value.trim().toWellFormed();
    if (!right) return field.focus();
    try {
      keepCorrection({ ...said, right });
    } catch {
      return say(view.remark, "The browser has no room for more corrections. Download them, and remove some.");
    }
    fill(view.text, (answer.text = right));
    view.card.classList.toggle("corrected", right !== said.wrong);
    say(view.remark, right !== said.wrong && "Corrected.");
    close();
  };
  const buttons = [el("button.primary", { type: "button", onclick: keep }, "Keep correction"), el("button", { type: "button", onclick: close }, "Discard")];
  const editor = el("div.stack", field, el("div.actions", buttons));
  view.text.hidden = view.correct.hidden = true;
  view.text.after(editor);
  field.focus();
}
