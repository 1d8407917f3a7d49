// The sources' weights, seen as shares of the mix.

import { sizeOf } from "./files.js";
import { corpusOf, numberOf, sourcesOf } from "./settings.js";

export const DEFAULT_SHARE = 0.1;

const rounded = (value) => Number(value.toPrecision(6));
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const weightOf = (source) => numberOf(source.weight);
const trained = (spec) => sourcesOf(spec).filter((source) => weightOf(source) !== 0);
const besideCorpus = (spec) => trained(spec).filter((source) => source !== corpusOf(spec));

export const isShare = (value) => numberOf(value) > 0 && numberOf(value) < 1;
export const isWeighted = (spec) => trained(spec).some((source) => source.weight != null);

/** What the weights give a source; NaN unless all of them are numbers. */
export function shareOf(spec, source) {
  const total = sum(sourcesOf(spec).map(weightOf));
  return Math.abs(total - 1) < 1e-5 ? weightOf(source) : rounded(weightOf(source) / total);
}

/** The general corpus's share, or else its weight as it is written. With no other source, that is its share to come. */
export function corpusShare(spec) {
  const corpus = corpusOf(spec);
  const share = besideCorpus(spec).length ? shareOf(spec, corpus ?? {}) : NaN;
  return Number.isNaN(share) ? (corpus?.weight ?? undefined) : share;
}

/** The sources' parts of 1, by the first of these measures that all of them have. */
function proportions(sources, ...measures) {
  const measure = [...measures, () => 1].find((size) => sources.every((source) => size(source) > 0));
  return sources.map((source) => measure(source) / sum(sources.map(measure)));
}

const bytesOf = (source) => sizeOf(source.path);

/** The other sources keep their proportions; those that have none yet get them from their files' sizes. */
export function setCorpusShare(spec, share) {
  const others = besideCorpus(spec);
  const rest = isShare(share) ? 1 - numberOf(share) : 1 - DEFAULT_SHARE;
  proportions(others, weightOf, bytesOf).forEach((part, index) => (others[index].weight = rounded(rest * part)));
  corpusOf(spec).weight = share;
}

/** Removes the weights, unless they say more about the sources beside the corpus than their files' sizes do. */
export function dropPlainWeights(spec) {
  const others = besideCorpus(spec);
  const [given, bySize] = [proportions(others, weightOf), proportions(others, bytesOf)];
  if (given.some((part, index) => Math.abs(part / bySize[index] - 1) > 1e-3)) return;
  for (const source of trained(spec)) delete source.weight;
}

/** The weight of a new source of this size, among those that have one. */
export function weightFor(spec, bytes) {
  const others = besideCorpus(spec);
  const weight = sum(others.map(weightOf)) * (bytes / sum(others.map(bytesOf)) || 1 / others.length);
  return weight > 0 ? rounded(weight) : undefined;
}

/** Makes a change to the sources that leaves the corpus's share as it is. */
export function keepingCorpusShare(spec, change) {
  const share = corpusShare(spec);
  change();
  if (share !== undefined && numberOf(share) !== 0 && corpusOf(spec)) setCorpusShare(spec, share);
}
