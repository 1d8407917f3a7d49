// Reads and changes a spec that is being written. Typed as YAML, any part of it may have any shape.

import { sizeOf } from "./files.js";

export const DEFAULT_CORPUS = "hf://datasets/monology/pile-uncopyrighted";
const DEFAULT_SHARE = 0.1;
const DEFAULT_BUDGET = 0.01;

const isMapping = (value) => value?.constructor === Object;
const rounded = (value) => Number(value.toPrecision(6));

export const read = (spec, key) => key.split(".").reduce((value, part) => (isMapping(value) ? value[part] : undefined), spec);

/** `undefined` removes the setting, and with it a section that is left empty. */
export function write(spec, key, value) {
  const [first, ...rest] = key.split(".");
  if (rest.length) {
    const section = isMapping(spec[first]) ? spec[first] : {};
    write(section, rest.join("."), value);
    value = Object.keys(section).length ? section : undefined;
  }
  if (value === undefined) delete spec[first];
  else spec[first] = value;
}

/** The same spec with the settings that people look for first on top. */
export const ordered = (spec) => ({ name: undefined, model: undefined, sources: undefined, ...spec });

export const modelKey = (spec) => (isMapping(spec.model) ? "model.path" : "model");
export const sourcesOf = (spec) => (Array.isArray(spec.sources) ? spec.sources.filter(isMapping) : []);
export const corpusOf = (spec) => sourcesOf(spec).find((source) => source.replay === true);
const trained = (spec) => sourcesOf(spec).filter((source) => source.weight !== 0);
const weightOf = (sources) => sources.reduce((sum, source) => sum + Number(source.weight), 0);

function freeName(spec, wanted) {
  const names = sourcesOf(spec).map((source) => source.name);
  let name = wanted;
  for (let number = 2; names.includes(name); number++) name = `${wanted} ${number}`;
  return name;
}

/** The general corpus's share of the mix, if weights say so. */
export function shareOf(spec) {
  const share = corpusOf(spec)?.weight / weightOf(trained(spec));
  return Number.isFinite(share) ? rounded(share) : undefined;
}

/** The other sources keep their proportions; those that have none yet get them from their files' sizes. */
export function setShare(spec, share) {
  const corpus = corpusOf(spec);
  const others = trained(spec).filter((source) => source !== corpus);
  const by = [(source) => source.weight, (source) => sizeOf(source.path), () => 1].find((size) => others.every((one) => size(one) > 0));
  const total = others.reduce((sum, source) => sum + Number(by(source)), 0);
  for (const source of others) source.weight = rounded(((1 - share) * by(source)) / total);
  corpus.weight = share;
}

export function addSource(spec, file) {
  const stem = file.filename.replace(/(\.[a-z0-9]{1,7})(\.(gz|zst|bz2|xz))?$/i, "").slice(0, 100) || "data";
  const [source, share] = [{ name: freeName(spec, stem), path: file.id }, shareOf(spec)];
  const own = trained(spec).filter((one) => !one.replay);
  if (own.length && weightOf(own) > 0) {
    const ownBytes = own.reduce((sum, one) => sum + sizeOf(one.path), 0);
    source.weight = rounded(weightOf(own) * (file.bytes / ownBytes || 1 / own.length));
  }
  spec.sources = sourcesOf(spec);
  spec.sources.splice(spec.sources.findLastIndex((one) => !one.replay) + 1, 0, source);
  if (share) setShare(spec, own.length ? share : Math.min(corpusOf(spec).weight, 0.99));
}

export function removeSource(spec, source) {
  const [share, left] = [shareOf(spec), sourcesOf(spec).filter((one) => one !== source)];
  write(spec, "sources", left.length ? left : undefined);
  if (share && share < 1 && corpusOf(spec)) setShare(spec, share);
}

export const guardOf = (spec) => (!corpusOf(spec) ? "none" : read(spec, "mix.forgetting_budget") == null ? "share" : "budget");

/** `guard` is budget, share or none. `corpusPath` is used if there is no general corpus yet. */
export function setGuard(spec, guard, corpusPath) {
  write(spec, "mix.forgetting_budget", guard === "budget" ? DEFAULT_BUDGET : undefined);
  if (guard === "none") {
    for (const source of sourcesOf(spec).filter((one) => one.replay === true)) removeSource(spec, source);
    if (trained(spec).length === 1) delete trained(spec)[0].weight;
    return;
  }
  if (corpusOf(spec)) return;
  const isWeighted = weightOf(trained(spec)) > 0;
  spec.sources = [...sourcesOf(spec), { name: freeName(spec, "general"), path: corpusPath, replay: true }];
  if (isWeighted) setShare(spec, DEFAULT_SHARE);
}
