// The one state of the New job screen. The job is its YAML text: the form shows what the service reads in that text,
// an edit in the form waits until the service has written it into the text, and the text is what starts.

import { persistently, post } from "./api.js";
import { edited } from "./edits.js";
import { lookUp } from "./files.js";
import { pathsOf } from "./settings.js";

const STORED_AS = `mixtune-draft ${location.search}`;
const newToken = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

const empty = () => ({
  text: "",
  edits: [],
  aside: {},
  reading: { text: null, spec: {}, problems: [], unreadable: null }, // `spec` is of the last text that could be read
  idempotencyKey: newToken(),
  inspection: null, // {id, settings}
  uploading: [], // file names
  startedJob: null,
});

function restored() {
  const stored = JSON.parse(sessionStorage.getItem(STORED_AS));
  const isDoneWith = stored?.startedJob && performance.getEntriesByType("navigation")[0]?.type === "navigate";
  return stored && !isDoneWith ? { ...empty(), ...stored, reading: { ...stored.reading, text: null } } : empty();
}

export const draft = restored();
let onChange;
let settling = null;

export const whenChanged = (listener) => (onChange = listener);

/** The settings with the edits that still wait. */
export const currentSpec = () => edited({ spec: draft.reading.spec, aside: draft.aside }, draft.edits).spec;

export function update(changes) {
  Object.assign(draft, changes);
  onChange();
  try {
    sessionStorage.setItem(STORED_AS, JSON.stringify(draft));
  } catch {
    // Only a text far above the service's limit is too large to store, and the service says so.
  }
}

function changeJob(changes) {
  update({ ...changes, idempotencyKey: newToken(), startedJob: null });
  settled();
}

export const setText = (text) => changeJob({ text });
export const edit = (...edits) => changeJob({ edits: [...draft.edits, ...edits] });

export function startOver() {
  sessionStorage.removeItem(STORED_AS);
  location.reload();
}

export const isSettled = () => draft.reading.text === draft.text && (!draft.edits.length || Boolean(draft.reading.unreadable));

/** Resolves once the text holds every edit and the service has read it, or has found that it cannot. */
export function settled() {
  async function settle() {
    while (!isSettled()) await (draft.reading.text === draft.text ? writeEdits() : readText());
  }
  settling ??= settle().finally(() => (settling = null));
  return settling.then(() => isSettled() || settled());
}

/** The service's reading of a text. If it refuses, the last settings that it could read stay. */
async function ask(text, path, body) {
  try {
    const { yaml, spec, problems } = await persistently(() => post(path, body));
    await persistently(() => lookUp(pathsOf(spec)));
    return { text: yaml, spec, problems, unreadable: null };
  } catch ({ message, param }) {
    const line = Number(message.match(/line (\d+)/)?.[1]) || null;
    return { text, spec: draft.reading.spec, problems: [], unreadable: { message, param, line } };
  }
}

async function readText() {
  const { text } = draft;
  const reading = await ask(text, "/v1/specs", text);
  if (text === draft.text) update({ reading: { ...reading, text } });
}

async function writeEdits() {
  const { text, edits } = draft;
  const { spec, aside } = edited({ spec: draft.reading.spec, aside: draft.aside }, edits);
  const reading = await ask(text, "/v1/specs/edits", { yaml: text, spec });
  if (text !== draft.text) return;
  if (reading.unreadable) update({ edits: [], reading: { ...draft.reading, problems: [reading.unreadable] } });
  else update({ text: reading.text, reading, aside, edits: draft.edits.slice(edits.length) });
}
