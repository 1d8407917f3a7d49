// Reads and changes a spec as plain values. Typed as YAML, any part of it may have any shape.

export const isMapping = (value) => typeof value === "object" && value !== null && !Array.isArray(value);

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

/** The number that the service reads a setting as, or NaN. */
export const numberOf = (value) => (typeof value === "number" || /^\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*$/i.test(value) ? Number(value) : NaN);

// What is typed always reaches the spec. If it is no value of its kind it goes there as text, which the service refuses.
export const asText = (text) => text.trim() || undefined;
export const asNumber = (text) => (Math.abs(numberOf(text)) <= Number.MAX_SAFE_INTEGER ? numberOf(text) : asText(text));

export const BUDGET = "mix.forgetting_budget";
export const modelKey = (spec) => (isMapping(spec.model) ? "model.path" : "model");
export const sourcesOf = (spec) => (Array.isArray(spec.sources) ? spec.sources.filter(isMapping) : []);
export const isReplay = (source) => /^(true|t|yes|y|on|1)$/i.test(source.replay);
export const corpusOf = (spec) => sourcesOf(spec).find(isReplay);
export const guardOf = (spec) => (read(spec, BUDGET) != null ? "budget" : corpusOf(spec) ? "share" : "none");
export const pathsOf = (spec) => [read(spec, modelKey(spec)), ...sourcesOf(spec).flatMap((source) => [source.path, source.eval_path])];
