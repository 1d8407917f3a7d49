// In a source's card: the text that was extracted, what a model will write from, and the settings that choose rows.

import { el } from "./dom.js";
import * as format from "./format.js";
import { asNumber, asText } from "./settings.js";

const LEFT_OUT = { where: "by the condition", dedupe: "as duplicates", limit: "by the limit", redact: "for keys or personal details" };
const SENSITIVE = { keys: "keys", cards: "card numbers", accounts: "account numbers", emails: "e-mail addresses", phones: "telephone numbers" };
const DEDUPE = { "": "Keep them", exact: "Drop exact ones", near: "Drop near ones too", prompt: "One row a question" };
const REDACT = { "": "Stop at keys and cards", mask: "Mask them", drop: "Drop their rows", keep: "Train on them" };
const SYNTHESIZE = { "": "The text as it is", base: "Questions and answers that the model writes" };

export const isLeftOut = (reason) => reason in LEFT_OUT;

/** A control that shows one setting of a source, and changes it. */
export function settingField(source, onPick, label, key, control, parse) {
  Object.assign(control.dataset, { source: source.name, key });
  control.addEventListener("change", () => onPick(source.name, key, parse(control.value)));
  return el("div.field", el("label", { onclick: () => control.focus() }, label), control);
}

export function cleaningFacts({ skipped, duplicates, near_duplicates, other_answers, sensitive = {}, synthesis }) {
  const leftOut = Object.keys(skipped).filter(isLeftOut).map((reason) => `${format.count(skipped[reason])} ${LEFT_OUT[reason]}`);
  const found = Object.entries(sensitive).map(([kind, rows]) => `${SENSITIVE[kind]} in ${format.counted(rows, "row")}`);
  return [
    leftOut.length > 0 && `left out: ${leftOut.join(", ")}`,
    duplicates > 0 && !synthesis && format.counted(duplicates, "duplicate"),
    near_duplicates > 0 && format.counted(near_duplicates, "near duplicate"),
    other_answers > 0 && `${format.count(other_answers)} with another answer to a question`,
    ...found,
  ];
}

export function synthesisFacts({ synthesis: { model, passages, prompts }, rows_read }) {
  const material = [passages > 0 && format.counted(passages, "passage"), prompts > 0 && format.counted(prompts, "prompt")].filter(Boolean);
  return `${model === "base" ? "the model" : model} will write up to ${format.counted(rows_read, "row")} from ${material.join(" and ")}, before training`;
}

export function passages({ synthesis }) {
  const passage = ({ file, headings, text }) => el("div.sample", el("p.hint", format.listed(file, headings)), el("pre", { tabindex: 0 }, text));
  return synthesis?.samples.map(passage);
}

export function documents({ documents = [], files }) {
  const one = ({ file, pages, characters, text, fault }) =>
    el(
      "details.sample",
      el("summary", format.listed(file, pages && format.counted(pages, "page"), fault ? "not read" : format.counted(characters, "character"))),
      fault ? el("p.field-error", fault) : el("pre", { tabindex: 0 }, [...text].length < characters ? `${text} […]` : text),
    );
  const some = documents.length === 100 && files > 100 ? "the first 100 documents" : format.counted(documents.length, "document");
  return documents.length > 0 && el("details.documents", el("summary", `The text that was extracted from ${some}`), documents.map(one));
}

const choice = (label, options) => el("select", { "aria-label": label }, Object.entries(options).map(([value, text]) => el("option", { value }, text)));

export function synthesisChoice(source, onPick) {
  const lacksAnswers = source.skipped.unknown_columns || source.skipped.empty_answer || source.skipped.no_answer;
  if (!(source.synthesis || source.documents?.length || source.format === "text" || lacksAnswers)) return null;
  const options = lacksAnswers && !source.documents?.length ? { "": "The rows as they are", base: "Also answers that the model writes" } : SYNTHESIZE;
  const field = settingField(source, onPick, "Train on", "synthesize", choice(`Train on, of ${source.name}`, options), asText);
  if (options === SYNTHESIZE) field.append(el("p.hint", "A chat model that is trained on pages learns to go on with them. To have it answer from them, train on questions."));
  return field;
}

export function rowChoices(source, isNeeded, onPick) {
  const field = (label, key, control, parse) => {
    control.ariaLabel = `${label}, of ${source.name}`;
    return settingField(source, onPick, label, key, control, parse);
  };
  const fields = [
    field("Only rows where", "where", el("input", { placeholder: "rating >= 4", spellcheck: "false" }), asText),
    field("A sample of", "limit", el("input", { inputmode: "numeric", placeholder: "all rows" }), asNumber),
    field("Duplicates", "dedupe", choice("", DEDUPE), asText),
    field("Keys and personal details", "redact", choice("", REDACT), asText),
  ];
  return el("details.choices", { open: isNeeded }, el("summary", "Leave out rows, keys or personal details"), el("div.fields", fields));
}
