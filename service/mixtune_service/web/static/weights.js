// The sources' weights, seen as shares of the mix. Where only replay has weights, those are its shares, and the run
// divides the rest by the other sources' sizes. So the form gives the others weights only if the YAML already does.

import { corpusOf, isReplay, numberOf, sourcesOf } from "./settings.js";

export const DEFAULT_SHARE = 0.1;

const rounded = (value) => Number(value.toPrecision(6));
const weightOf = (source) => numberOf(source.weight);
const totalOf = (sources) => sources.reduce((total, source) => total + weightOf(source), 0);
const trained = (spec) => sourcesOf(spec).filter((source) => weightOf(source) !== 0);
const ownSources = (spec) => trained(spec).filter((source) => !isReplay(source));
const besideCorpus = (spec) => trained(spec).filter((source) => source !== corpusOf(spec));
const areAllWeighted = (spec) => totalOf(ownSources(spec)) > 0 && totalOf(besideCorpus(spec)) > 0;

export const isShare = (value) => numberOf(value) > 0 && numberOf(value) < 1;
export const isWeighted = (spec) => trained(spec).some((source) => source.weight != null);

/** What the weights give a source; NaN if they do not say. */
export function shareOf(spec, source) {
  const total = areAllWeighted(spec) ? totalOf(sourcesOf(spec)) : 1;
  return Math.abs(total - 1) < 1e-5 ? weightOf(source) : rounded(weightOf(source) / total);
}

/** The general corpus's share, or else its weight as it is written. */
export function corpusShare(spec) {
  const corpus = corpusOf(spec) ?? {};
  const share = shareOf(spec, corpus);
  return Number.isNaN(share) ? (corpus.weight ?? undefined) : share;
}

/** Other sources that have weights keep their proportions. */
export function setCorpusShare(spec, share) {
  if (areAllWeighted(spec) && isShare(share)) {
    const factor = (1 - numberOf(share)) / totalOf(besideCorpus(spec));
    for (const source of besideCorpus(spec)) source.weight = rounded(factor * weightOf(source));
  }
  corpusOf(spec).weight = share;
}

/** Removes the weights if all that they say is the corpus's share. */
export function dropPlainWeights(spec) {
  const others = besideCorpus(spec);
  if (others.length > 1 && others.some((source) => source.weight != null)) return;
  for (const source of trained(spec)) delete source.weight;
}

/** Where the other sources have weights, a new one gets their mean. */
export const weightOfNewSource = (spec) => (areAllWeighted(spec) ? rounded(totalOf(ownSources(spec)) / ownSources(spec).length) : undefined);

/** Makes a change to the sources that leaves the corpus's share as it is. */
export function keepingCorpusShare(spec, change) {
  const share = corpusShare(spec);
  if (besideCorpus(spec).length === 1 && ownSources(spec).length === 1) delete ownSources(spec)[0].weight;
  change();
  if (share !== undefined && corpusOf(spec)) setCorpusShare(spec, share);
}
