// What the form can do to a job. An edit is plain data, so that it can wait for the service and outlive a reload.
// Each changes `job.spec`, and `job.aside`: what was typed under a choice that is not the chosen one now.

import { BUDGET, corpusOf, guardOf, isReplay, modelKey, read, sourcesOf, write } from "./settings.js";
import { corpusShare, DEFAULT_SHARE, dropPlainWeights, isWeighted, keepingCorpusShare, setCorpusShare, weightOfNewSource } from "./weights.js";

const DEFAULT_BUDGET = 0.01;
const DEFAULT_CORPUS = { name: "general", path: "hf://datasets/monology/pile-uncopyrighted", replay: true };

/** How an edit names a source, whose place in the list may change while the edit waits. */
export const referenceTo = (spec, source) => ({ index: sourcesOf(spec).indexOf(source), path: source.path });

function find(spec, { index, path }) {
  const hasPath = (source) => JSON.stringify(source?.path) === JSON.stringify(path);
  return [sourcesOf(spec)[index], ...sourcesOf(spec)].find((source) => source && hasPath(source));
}

function insertSource(spec, source, position) {
  const sources = sourcesOf(spec);
  let name = source.name;
  for (let number = 2; sources.some((other) => other.name === name); number++) name = `${source.name} ${number}`;
  spec.sources = sources.toSpliced(position ?? sources.length, 0, { ...source, name });
}

function removeSources(spec, isGone) {
  const left = sourcesOf(spec).filter((source) => !isGone(source));
  write(spec, "sources", left.length ? left : undefined);
}

function addCorpus({ spec, aside }) {
  const wasWeighted = isWeighted(spec);
  for (const source of aside.replay ?? [DEFAULT_CORPUS]) insertSource(spec, source);
  delete aside.replay;
  if (wasWeighted) setCorpusShare(spec, corpusOf(spec).weight ?? DEFAULT_SHARE);
}

function setGuard(job, guard) {
  const { spec, aside } = job;
  const before = guardOf(spec);
  if (guard === before) return;
  if (before === "budget") aside.budget = read(spec, BUDGET);
  if (before === "share") aside.share = corpusShare(spec);
  write(spec, BUDGET, guard === "budget" ? (aside.budget ?? DEFAULT_BUDGET) : undefined);
  if (guard === "none" && corpusOf(spec)) {
    write(corpusOf(spec), "weight", corpusShare(spec));
    aside.replay = sourcesOf(spec).filter(isReplay);
    removeSources(spec, isReplay);
  }
  if (guard !== "none" && !corpusOf(spec)) addCorpus(job);
  if (guard === "share" && aside.share !== undefined) setCorpusShare(spec, aside.share);
  if (guard !== "share" && !(aside.replay?.length > 1)) dropPlainWeights(spec);
}

const EDITS = {
  setting: ({ spec }, { key, value }) => write(spec, key === "model" ? modelKey(spec) : key, value),

  guard: (job, { guard }) => setGuard(job, guard),

  share: ({ spec }, { value }) => corpusOf(spec) && setCorpusShare(spec, value),

  corpus(job, { value }) {
    if (guardOf(job.spec) === "none") setGuard(job, "budget");
    if (!corpusOf(job.spec)) addCorpus(job);
    write(corpusOf(job.spec), "path", value);
  },

  addFile({ spec }, { file }) {
    const name = file.filename.replace(/(\.[a-z0-9]{1,7})(\.(gz|zst|bz2|xz))?$/i, "").slice(0, 100) || "data";
    keepingCorpusShare(spec, () => {
      const source = { name, path: file.id };
      write(source, "weight", weightOfNewSource(spec));
      insertSource(spec, source, sourcesOf(spec).findLastIndex((one) => !isReplay(one)) + 1);
    });
  },

  replaceFile({ spec }, { old, id }) {
    for (const source of sourcesOf(spec)) for (const key of ["path", "eval_path"]) if (source[key] === old) source[key] = id;
  },

  sourceSetting: ({ spec }, { source, key, value }) => write(find(spec, source) ?? {}, key, value),

  removeSource({ spec }, { source }) {
    const gone = find(spec, source);
    keepingCorpusShare(spec, () => removeSources(spec, (one) => one === gone));
  },
};

/** A copy of `job`, which is `{spec, aside}`, after `edits`. */
export function edited(job, edits) {
  const copy = structuredClone(job);
  for (const edit of edits) EDITS[edit.kind](copy, edit);
  return copy;
}
