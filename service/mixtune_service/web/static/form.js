// The form's side of a new job. It keeps nothing: each field shows one setting of the draft, and sends an edit.

import { byId, el, fill } from "./dom.js";
import { currentSpec, edit } from "./draft.js";
import { referenceTo } from "./edits.js";
import { describe } from "./files.js";
import * as format from "./format.js";
import { asNumber, asText, BUDGET, corpusOf, guardOf, isReplay, modelKey, numberOf, read, sourcesOf } from "./settings.js";
import { corpusShare, isShare, isWeighted, shareOf } from "./weights.js";

const NO_PERCENTAGE = "Give a percentage above 0 and below 100.";

function asFraction(text) {
  const fraction = Number((numberOf(text.replace(",", ".").replace("%", "")) / 100).toPrecision(10));
  return isShare(fraction) ? fraction : `${text.trim().replace(/%$/, "")}%`;
}

const shown = (value) => (value == null ? "" : typeof value === "object" ? JSON.stringify(value) : String(value));
const shownPercent = (value) => (Number.isNaN(numberOf(value)) ? shown(value).replace(/%$/, "") : shown(Number((value * 100).toPrecision(10))));

const setting = (key, parse, show = shown) => ({
  edit: (text) => ({ kind: "setting", key, value: parse(text) }),
  text: (spec) => show(read(spec, key === "model" ? modelKey(spec) : key)),
});
const FIELDS = {
  model: setting("model", asText),
  "job-name": setting("name", asText),
  method: setting("tune.method", asText, (method) => shown(method).trim().toLowerCase().replace(/^lora$/, "")),
  epochs: setting("train.epochs", asNumber),
  rate: setting("train.learning_rate", asNumber),
  workers: setting("compute.workers", asNumber),
  budget: setting(BUDGET, asFraction, shownPercent),
  share: { edit: (text) => ({ kind: "share", value: asFraction(text) }), text: (spec) => shownPercent(corpusShare(spec)) },
  corpus: { edit: (text) => ({ kind: "corpus", value: asText(text) }), text: (spec) => shown(corpusOf(spec)?.path) },
};

// A field that is being typed in keeps its spelling, such as "1e-" or "2.", for as long as its setting stays the same.
const lastShown = new WeakMap();
let typedIn = null;

function show(input, text) {
  const keepsSpelling = input === typedIn || (input === document.activeElement && lastShown.get(input) === text);
  if (!keepsSpelling) input.value = text;
  lastShown.set(input, text);
}

function onInput(input, editOf) {
  input.addEventListener("input", () => {
    typedIn = input;
    edit(editOf(input.value));
    typedIn = null;
  });
  input.addEventListener("blur", () => (input.value = lastShown.get(input)));
}

export function connectForm() {
  for (const [id, field] of Object.entries(FIELDS)) onInput(byId(id), field.edit);
  for (const radio of document.getElementsByName("guard")) radio.addEventListener("change", () => edit({ kind: "guard", guard: radio.value }));
}

export function showForm(spec) {
  for (const [id, field] of Object.entries(FIELDS)) show(byId(id), field.text(spec));
  byId("epochs").placeholder = read(spec, "train.steps") || read(spec, "train.tokens") ? "" : "auto";
  for (const id of ["model", "corpus"]) showMeaning(id, FIELDS[id].text(spec));
  showGuard(spec);
  showSources(spec);
}

function showMeaning(id, path) {
  const hint = byId(`${id}-hint`);
  hint.dataset.usual ??= hint.textContent;
  fill(hint, describe(path) === path ? hint.dataset.usual : `This is ${describe(path)}.`);
}

function showGuard(spec) {
  const [corpus, guard] = [corpusOf(spec), guardOf(spec)];
  const fieldOf = (id) => byId(id).closest(".field");
  const corpusKey = corpus ? `sources[${spec.sources.indexOf(corpus)}]` : "";
  document.querySelector(`[name=guard][value=${guard}]`).checked = true;
  byId("guarded").hidden = guard === "none";
  fieldOf("budget").hidden = guard !== "budget";
  fieldOf("share").hidden = !corpus || (guard === "budget" && !isWeighted(spec) && corpus.weight == null);
  fill(byId("share").labels[0], guard === "budget" ? "Its share at the start, %" : "Its share of the mix, %");
  byId("share").placeholder = corpus?.weight == null ? "10" : "";
  fieldOf("corpus").dataset.setting = corpusKey;
  fieldOf("share").dataset.setting = corpusKey && `${corpusKey}.weight`;
}

/** Rows are kept, and only their content changes, so that one being typed in keeps its focus. */
function showSources(spec) {
  const [list, sources] = [byId("sources"), sourcesOf(spec).filter((source) => source !== corpusOf(spec))];
  while (list.children.length > sources.length) list.lastChild.remove();
  while (list.children.length < sources.length) list.append(sourceRow());
  sources.forEach((source, position) => {
    const row = list.children[position];
    const [name, about, remove] = row.children;
    const share = numberOf(source.weight) === 0 ? "only evaluated" : shareOf(spec, source) > 0 && `${format.percent(shareOf(spec, source))} of the mix`;
    row.dataset.setting = `sources[${spec.sources.indexOf(source)}]`;
    row.dataset.position = sourcesOf(spec).indexOf(source);
    show(name, shown(source.name));
    fill(about, el("span.clipped", shown(describe(source.path))), el("span.hint", format.listed(share, isReplay(source) && "general data")));
    remove.ariaLabel = `Remove ${shown(source.name)}`;
  });
}

function sourceRow() {
  const source = (spec = currentSpec()) => referenceTo(spec, sourcesOf(spec)[row.dataset.position]);
  const onclick = ({ detail }) => {
    if (detail > 1) return; // the next row has moved under a double click
    byId("files").focus();
    edit({ kind: "removeSource", source: source() });
  };
  const name = el("input", { "aria-label": "Source name" });
  onInput(name, (text) => ({ kind: "sourceSetting", source: source(), key: "name", value: asText(text) }));
  const row = el("li", name, el("div.quiet"), el("button.plain", { type: "button", onclick }, "Remove"), el("p.field-error"));
  return row;
}

/** Shows each problem at the narrowest field that covers its setting. Returns the first field that has one. */
export function showProblems(problems) {
  const fields = [...byId("form").querySelectorAll("[data-setting]")];
  const parts = (key) => `${key}.`.replaceAll("[", ".[");
  const fieldOf = ({ param }) =>
    fields
      .filter((field) => field.dataset.setting && !field.closest("[hidden]") && parts(param).startsWith(parts(field.dataset.setting)))
      .sort((one, other) => other.dataset.setting.length - one.dataset.setting.length)[0];
  for (const field of fields) {
    const input = field.querySelector(":scope > :is(input, select), :scope > .joined > input");
    const messages = problems.filter((problem) => fieldOf(problem) === field).map((problem) => problem.message);
    const isNoPercentage = ["budget", "share"].includes(input?.id) && !isShare(asFraction(input.value));
    fill(field.querySelector(":scope > .field-error"), messages.length ? (isNoPercentage ? NO_PERCENTAGE : messages.join("\n")) : null);
    if (input) input.ariaInvalid = messages.length ? "true" : null;
  }
  return fields.find((field) => problems.some((problem) => fieldOf(problem) === field));
}
