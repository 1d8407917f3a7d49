// The form's side of a new job: each field shows one setting of the draft, and changes it.

import { upload } from "./api.js";
import { byId, el, fill } from "./dom.js";
import * as draft from "./draft.js";
import { describe, isUpload, remember } from "./files.js";

const asText = (text) => text.trim() || undefined;
/** What is no number stays text, for the service to say what is wrong with it. */
const asNumber = (text) => (text.trim() && Number.isFinite(Number(text)) ? Number(text) : asText(text));
const asFraction = (text) => Number((Number(text.replace(",", ".").replace("%", "")) / 100).toPrecision(10));
const asPercent = (fraction) => (typeof fraction === "number" ? Number((fraction * 100).toPrecision(10)) : fraction);
const shown = (value) => (value == null ? "" : typeof value === "object" ? JSON.stringify(value) : String(value));

const PLAIN_FIELDS = {
  "job-name": ["name", asText],
  method: ["tune.method", asText],
  epochs: ["train.epochs", asNumber],
  rate: ["train.learning_rate", asNumber],
  workers: ["compute.workers", asNumber],
};
const PERCENT_FIELDS = { budget: "Give a percentage between 0 and 100, such as 1.", share: "Give a percentage between 0 and 100, such as 10." };

let edit; // takes a function that changes the draft
let uploadsUnderWay = 0;

export function connectForm(editDraft) {
  edit = editDraft;
  const on = (id, change) => byId(id).addEventListener("input", ({ target }) => edit((spec) => change(spec, target.value)));
  for (const [id, [key, parse]] of Object.entries(PLAIN_FIELDS)) on(id, (spec, text) => draft.write(spec, key, parse(text)));
  on("model", (spec, text) => draft.write(spec, draft.modelKey(spec), asText(text)));
  on("corpus", (spec, text) => draft.write(draft.corpusOf(spec), "path", asText(text)));
  on("budget", (spec, text) => isPercent(text) && draft.write(spec, "mix.forgetting_budget", asFraction(text)));
  on("share", (spec, text) => isPercent(text) && draft.setShare(spec, asFraction(text)));
  for (const radio of document.getElementsByName("guard")) {
    radio.addEventListener("change", () => edit((spec) => draft.setGuard(spec, radio.value, byId("corpus").value || draft.DEFAULT_CORPUS)));
  }
  connectUploads();
}

const isPercent = (text) => asFraction(text) > 0 && asFraction(text) < 1;

function connectUploads() {
  const useAsCorpus = (spec, file) => draft.corpusOf(spec) && draft.write(draft.corpusOf(spec), "path", file.id);
  for (const [id, use] of [["files", draft.addSource], ["corpus-file", useAsCorpus]]) {
    byId(id).addEventListener("change", ({ target }) => {
      receive([...target.files], use);
      target.value = "";
    });
  }
  // The whole page takes a drop: the browser would answer a near miss by leaving it.
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      byId("drop").classList.toggle("awaiting", type === "dragover");
      if (type === "drop") receive([...event.dataTransfer.files], draft.addSource);
    });
  }
}

async function receive(files, use) {
  for (const old of byId("uploads").querySelectorAll(".field-error")) old.remove();
  uploadsUnderWay += files.length;
  for (const file of files) {
    const bar = el("progress", { value: 0, "aria-label": "Uploaded" });
    const line = byId("uploads").appendChild(el("div.hint", `Uploading ${file.name}`, bar));
    const stored = await upload(file, (fraction) => (bar.value = fraction)).catch((error) => {
      const cause = error.status ? error.message : "It may be a folder, or the service does not answer.";
      line.before(el("p.field-error", `${file.name} was not uploaded. ${cause}`));
    });
    line.remove();
    uploadsUnderWay -= 1;
    if (stored) remember(stored);
    edit((spec) => stored && use(spec, stored));
  }
}

/** Why the form is not yet what the draft says, if it is not. */
export function unfinished() {
  if (uploadsUnderWay) return "A file is still being uploaded.";
  const wrong = Object.keys(PERCENT_FIELDS).find(isWrongPercent);
  return wrong && PERCENT_FIELDS[wrong];
}

function isWrongPercent(id) {
  return !byId(id).closest("[hidden]") && byId(id).value !== "" && !isPercent(byId(id).value);
}

export function showForm(spec) {
  const show = (id, value) => {
    const isBeingTyped = document.activeElement === byId(id) || (id in PERCENT_FIELDS && isWrongPercent(id));
    if (!isBeingTyped) byId(id).value = shown(value);
  };
  const [corpus, guard] = [draft.corpusOf(spec), draft.guardOf(spec)];
  for (const [id, [key]] of Object.entries(PLAIN_FIELDS)) show(id, draft.read(spec, key));
  if (byId("method").selectedIndex < 0) byId("method").value = "";
  byId("rate").placeholder = byId("method").value === "full" ? "1e-5" : "2e-4";
  byId("epochs").placeholder = draft.read(spec, "train.steps") || draft.read(spec, "train.tokens") ? "" : "1";
  show("model", draft.read(spec, draft.modelKey(spec)));
  document.querySelector(`[name=guard][value=${guard}]`).checked = true;
  byId("guarded").hidden = !corpus;
  for (const id of Object.keys(PERCENT_FIELDS)) byId(id).closest(".field").hidden = guard !== id;
  if (corpus) {
    show("corpus", corpus.path);
    show("budget", asPercent(draft.read(spec, "mix.forgetting_budget")));
    show("share", asPercent(draft.shareOf(spec)));
    fill(byId("corpus-hint"), isUpload(corpus.path) ? describe(corpus.path) : "A dataset's address, or an upload.");
  }
  byId("corpus").closest(".field").dataset.setting = corpus ? `sources[${spec.sources.indexOf(corpus)}]` : "";
  showSources(spec, draft.sourcesOf(spec).filter((source) => source !== corpus));
}

/** Rows are kept, and only their content changes, so that one being typed in keeps its focus. */
function showSources(spec, sources) {
  const list = byId("sources");
  while (list.children.length > sources.length) list.lastChild.remove();
  while (list.children.length < sources.length) list.append(sourceRow());
  sources.forEach((source, position) => {
    const row = list.children[position];
    const [name, path, remove] = row.children;
    row.dataset.index = spec.sources.indexOf(source);
    row.dataset.setting = `sources[${row.dataset.index}]`;
    if (document.activeElement !== name) name.value = shown(source.name);
    fill(path, shown(describe(source.path)));
    remove.ariaLabel = `Remove ${shown(source.name)}`;
  });
}

function sourceRow() {
  const source = (spec) => spec.sources[row.dataset.index];
  const oninput = ({ target }) => edit((spec) => draft.write(source(spec), "name", asText(target.value)));
  const onclick = () => {
    byId("files").focus();
    edit((spec) => draft.removeSource(spec, source(spec)));
  };
  const name = el("input", { "aria-label": "Source name", oninput });
  const row = el("li", name, el("span.quiet.clipped"), el("button.plain", { type: "button", onclick }, "Remove"), el("p.field-error"));
  return row;
}

/** Shows a problem at the narrowest field that covers its setting. Returns that field, if there is one. */
export function showProblem(problem) {
  const covers = ({ dataset }) => dataset.setting && `${problem?.param}.`.replace("[", ".[").startsWith(`${dataset.setting}.`.replace("[", ".["));
  const fields = [...byId("form").querySelectorAll("[data-setting]")];
  const found = fields.filter(covers).sort((one, other) => other.dataset.setting.length - one.dataset.setting.length)[0];
  for (const field of fields) {
    const input = field.querySelector(":scope > :is(input, select), :scope > .joined > input");
    const own = input?.id in PERCENT_FIELDS && isWrongPercent(input.id) && PERCENT_FIELDS[input.id];
    const message = own || (field === found && problem.message);
    fill(field.querySelector(":scope > .field-error"), message);
    if (input) input.ariaInvalid = message ? "true" : null;
  }
  return found;
}
