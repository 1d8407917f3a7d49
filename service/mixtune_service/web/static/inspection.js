// Shows the result of a dry run: the plan, the problems, and each source's rows as the model will see them.

import { el, remarks, tile } from "./dom.js";
import * as format from "./format.js";
import { sentence } from "./status.js";

const ROLES = { prompt: "Question", answer: "Answer", text: "Or: plain text", messages: "Or: a whole conversation" };
const KINDS = { prompt: "questions and answers", chat: "conversations", text: "plain text", completion: "prompts and completions" };
const LONGEST_SEGMENT = 4000;

const fileName = (path) => path.split("/").at(-1);

export const errorsOf = (result) => result.problems.filter((problem) => problem.level === "error");

/** `columnsOf(name)` gives a source's `columns`, and `onPick(name, role, column)` changes them. */
export function findings(result, columnsOf, onPick) {
  const failing = new Set(errorsOf(result).map((problem) => problem.source));
  const needsColumns = (source) => failing.has(source.name) && source.columns.length > 0 && !source.rows_kept;
  const card = (source) => sourceCard(source, result.plan.sources[source.name], result.plan.unit, picker(source, columnsOf(source.name), needsColumns(source), onPick));
  return [
    result.plan.steps > 0 && planTiles(result),
    result.problems.length ? el("div.card.flush", remarks(result.problems.map(problemItem))) : el("p.note.good", "No problems were found."),
    result.sources.filter((source) => source.rows_read || source.columns.length).map(card),
  ];
}

function problemItem({ level, source, file, line, message, param }) {
  const place = format.listed(source, file && fileName(file), line != null && `line ${format.count(line)}`, !source && param);
  return { level, place, message };
}

function planTiles({ plan, sources }) {
  const batch = plan.batch_examples ? format.counted(plan.batch_examples, "example") : `about ${format.counted(plan.batch_tokens, "token")}`;
  const heldOut = sources.reduce((sum, source) => sum + source.rows_held_out + (source.eval_rows ?? 0), 0);
  const all = plan.compute && plan.compute.trainable_parameters + plan.compute.frozen_parameters;
  return el(
    "div.tiles",
    tile("Steps", format.count(plan.steps), `of ${batch}`),
    tile("Tokens", format.compact(plan.tokens), `at most ${format.count(plan.max_length)} an example`),
    tile("Held out", format.counted(heldOut, "row"), "to measure the result on"),
    plan.compute && tile("Weights that train", format.compact(plan.compute.trainable_parameters), `of ${format.compact(all)}`),
  );
}

function sourceCard(source, part, unit, columnPicker) {
  const skipped = Object.entries(source.skipped).map(([reason, rows]) => `${reason.replaceAll("_", " ")} (${format.count(rows)})`);
  const facts = format.listed(
    KINDS[source.format],
    source.rows_read > 0 && `${format.count(source.rows_kept)} of ${format.counted(source.rows_read, source.sampled ? "sampled row" : "row")} kept`,
    skipped.length > 0 && `skipped: ${skipped.join(", ")}`,
    part && `${format.percent(part.shares[unit])} of the mix`,
    part && `read ${Number(part.passes.toPrecision(2))}×`,
  );
  return el(
    "section.card.finding",
    el("div", el("h3", source.name), el("p.quiet", sentence(facts))),
    source.samples.length > 0 && el("p.hint", "The model learns to write the ", el("mark", "highlighted"), " tokens, and only reads the rest."),
    source.samples.map(sample),
    columnPicker,
  );
}

function sample({ file, line, segments, loss_mask }) {
  const shortened = (text) => (text.length > LONGEST_SEGMENT ? `${text.slice(0, LONGEST_SEGMENT / 2)} […] ${text.slice(-LONGEST_SEGMENT / 2)}` : text);
  const counts = `${format.count(loss_mask.filter(Boolean).length)} of ${format.counted(loss_mask.length, "token")} trained`;
  return el(
    "div.sample",
    el("p.hint", format.listed(fileName(file), `line ${format.count(line)}`, counts)),
    el("pre", { tabindex: 0 }, segments.map(({ text, trained }) => el(trained ? "mark" : "span", shortened(text)))),
  );
}

function picker(source, chosen, isNeeded, onPick) {
  if (source.columns.length < 2 && !isNeeded) return null;
  const field = ([role, label]) => {
    const option = (column) => el("option", { value: column, selected: chosen?.[role] === column }, column);
    const onchange = ({ target }) => onPick(source.name, role, target.value || undefined);
    const select = el("select", { "aria-label": `${label} column of ${source.name}`, onchange }, el("option", { value: "" }, "–"), source.columns.map(option));
    return el("div.field", el("label", { onclick: () => select.focus() }, label), select);
  };
  return el(
    "details",
    { open: isNeeded },
    el("summary", isNeeded ? "Say which column is which" : "Choose other columns"),
    el("div.fields.four", Object.entries(ROLES).map(field)),
  );
}
