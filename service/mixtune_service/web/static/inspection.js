// Shows the result of a dry run: the plan, the problems, and each source's rows as the model will see them.

import { el, remarks, tile } from "./dom.js";
import { estimateTiles } from "./estimate.js";
import * as format from "./format.js";
import { measureLabel } from "./measures.js";
import { cleaningFacts, documents, isLeftOut, passages, rowChoices, settingField, synthesisChoice, synthesisFacts } from "./preparation.js";
import { asNumber, read } from "./settings.js";
import { sentence } from "./status.js";

const ROLES = {
  prompt: "Question",
  answer: "Answer",
  label: "Its label or rating",
  chosen: "Or: the better answer",
  rejected: "And the worse answer",
  text: "Or: plain text",
  messages: "Or: a conversation",
  system: "System prompt",
};
const KINDS = {
  prompt: "questions and answers",
  chat: "conversations",
  text: "plain text",
  completion: "prompts and completions",
  label: "texts and their labels",
  tokens: "tokens",
};
const OBJECTIVES = { dpo: "Preference pairs (DPO)", kto: "Good and bad answers (KTO)" };
const LONGEST_SEGMENT = 4000;

const fileName = (path) => path.split("/").at(-1);

export const errorsOf = (result) => result.problems.filter((problem) => problem.level === "error");

/** `onPick(name, key, value)` changes a setting of a source. */
export function findings(result, onPick) {
  const isAboutChoices = ({ param }) => /\.(where|dedupe|redact)$/.test(param);
  const fails = (source, aboutChoices) => errorsOf(result).some((error) => error.source === source.name && isAboutChoices(error) === aboutChoices);
  const controls = (source) => [
    picker(source, fails(source, false) && source.columns.length > 0 && !source.documents?.length, onPick),
    rowChoices(source, fails(source, true), onPick),
  ];
  const card = (source) => sourceCard(source, result.plan.sources[source.name], result.plan.unit, synthesisChoice(source, onPick), controls(source));
  return [
    result.plan.steps > 0 && planTiles(result),
    result.work?.length > 0 && estimateTiles(result.estimate),
    result.plan.self_replay && el("p.note", result.plan.self_replay),
    result.problems.length ? el("div.card.flush", remarks(result.problems.map(problemItem))) : el("p.note.good", "No problems were found."),
    result.sources.filter((source) => source.rows_read || source.columns.length || source.documents?.length).map(card),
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

function sourceCard(source, part, unit, trainOn, controls) {
  const skipped = Object.entries(source.skipped).filter(([reason]) => !isLeftOut(reason)).map(([reason, rows]) => `${reason.replaceAll("_", " ")} (${format.count(rows)})`);
  const facts = format.listed(
    source.synthesis ? synthesisFacts(source) : KINDS[source.format],
    source.rows_read > 0 && !source.synthesis && `${format.count(source.rows_kept)} of ${format.counted(source.rows_read, source.sampled ? "sampled row" : "row")} kept`,
    skipped.length > 0 && `skipped: ${skipped.join(", ")}`,
    ...cleaningFacts(source),
    source.metrics?.length > 0 && `scored by: ${source.metrics.map((name) => (name === "json" ? "JSON fields" : measureLabel(name))).join(", ")}`,
    source.labels?.length > 0 && format.counted(source.labels.length, "label"),
    source.repeated_rows > 0 && `held-out rows that repeat a trained one: ${format.count(source.repeated_rows)}`,
    part && `${format.percent(part.shares[unit])} of the mix`,
    part && `read ${Number(part.passes.toPrecision(2))}×`,
  );
  return el(
    "section.card.finding",
    el(
      "div",
      el("div.titled", el("h3", source.name), source.rows_kept > 0 && el("span.badge.objective", OBJECTIVES[source.objective] ?? "Supervised")),
      el("p.quiet", sentence(facts)),
      source.preference && el("p.quiet", preferenceFacts(source)),
      unusedKeys(source.unused),
    ),
    trainOn,
    source.samples.length > 0 && el("p.hint", ...howItLearns(source)),
    source.samples.map(sample),
    passages(source),
    documents(source),
    controls,
  );
}

function preferenceFacts({ objective, preference: { good, bad, good_tokens, bad_tokens, longer_wins } }) {
  return format.listed(
    objective === "dpo" ? format.counted(good, "pair") : `${format.count(good)} good and ${format.count(bad)} bad answers`,
    `a good answer has ${format.count(good_tokens)} tokens on average, and a bad one ${format.count(bad_tokens)}`,
    longer_wins != null && `the good one is longer in ${format.percent(longer_wins)} of cases`,
  );
}

function unusedKeys(unused) {
  const keys = Object.entries(unused ?? {}).map(([key, rows], index) => [index > 0 && ", ", el("code", key), ` (${format.counted(rows, "row")})`]);
  return keys.length > 0 && el("p.unused", "Not trained: ", keys);
}

function howItLearns({ preference }) {
  if (preference) return ["The model learns to favour ", el("mark", "good"), " answers over ", el("mark.bad", "bad"), " ones, and only reads the rest."];
  return ["The model learns to write the ", el("mark", "highlighted"), " tokens, and only reads the rest."];
}

function tokens(segments, mark = "mark") {
  const shortened = (text) => (text.length > LONGEST_SEGMENT ? `${text.slice(0, LONGEST_SEGMENT / 2)} […] ${text.slice(-LONGEST_SEGMENT / 2)}` : text);
  return el("pre", { tabindex: 0 }, segments.map(({ text, trained }) => el(trained ? mark : "span", shortened(text))));
}

function sample({ file, line, segments, loss_mask, answers = [] }) {
  const counts = !answers.length && `${format.count(loss_mask.filter(Boolean).length)} of ${format.counted(loss_mask.length, "token")} trained`;
  const [good, bad] = answers.length > 1 ? ["Chosen", "Rejected"] : ["Good answer", "Bad answer"];
  const answer = (one) => el("div", el("p.hint", one.good ? good : bad), tokens(one.segments, one.good ? "mark" : "mark.bad"));
  return el(
    "div.sample",
    el("p.hint", format.listed(fileName(file), line > 0 && `line ${format.count(line)}`, counts)),
    tokens(segments),
    answers.length > 0 && el("div.answers", answers.map(answer)),
  );
}

function picker(source, isNeeded, onPick) {
  if (source.columns.length < 2 && !isNeeded) return null;
  const field = (...parts) => settingField(source, onPick, ...parts);
  const column = ([role, label]) => {
    const options = ["", ...source.columns].map((name) => el("option", { value: name }, name || "–"));
    return field(label, `columns.${role}`, el("select", { "aria-label": `${label}: column of ${source.name}` }, options), (name) => name || undefined);
  };
  const rating = el("input", { inputmode: "decimal", "aria-label": `Lowest good rating of ${source.name}` });
  const fields = Object.entries(ROLES).map(column).toSpliced(3, 0, field("Lowest good rating", "min_rating", rating, asNumber));
  return el("details.columns", { open: isNeeded }, el("summary", isNeeded ? "Say which column is which" : "Choose other columns"), el("div.fields", fields));
}

/** Brings the pickers in `findings` up to date. `sourceNamed(name)` gives a source's settings. */
export function showPicks(findings, sourceNamed) {
  for (const control of findings.querySelectorAll("[data-key]")) {
    const setting = read(sourceNamed(control.dataset.source), control.dataset.key) ?? "";
    const value = typeof setting === "object" ? JSON.stringify(setting) : String(setting);
    if (control.options && ![...control.options].some((option) => option.value === value)) control.append(el("option", { value }, value));
    if (control !== document.activeElement) control.value = value;
  }
}
