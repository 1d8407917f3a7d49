// Pausing, resuming, cancelling and downloading.

import { jobPath, post, request } from "./api.js";
import { byId, save, say } from "./dom.js";
import * as format from "./format.js";
import { isFinished } from "./status.js";

// A download that needs a key passes through the browser's memory.
const LARGEST_DOWNLOAD = 2e9;

/** Runs what a button does, once at a time, and shows a refusal. The button stays focusable meanwhile. */
export async function act(button, doing, action) {
  if (button.ariaDisabled === "true") return;
  button.ariaDisabled = "true";
  say(byId("refusal"), null);
  say(byId("doing"), doing);
  try {
    await action();
  } catch (error) {
    say(byId("refusal"), error.message);
  } finally {
    button.ariaDisabled = null;
    say(byId("doing"), null);
  }
}

export function downloadModel(button, id, { merged = false, step = null, gguf = null } = {}) {
  const query = new URLSearchParams({ merged, ...(step !== null && { step }), ...(gguf && { gguf }) });
  const command = `mixtune download ${id}${merged ? " --merged" : ""}${gguf ? ` --format gguf --quantize ${gguf}` : ""}${step === null ? "" : ` --step ${step}`}`;
  return act(button, "Preparing the model…", async () => {
    const response = await request(`${jobPath(id)}/model?${query}`, { patient: true });
    const size = Number(response.headers.get("Content-Length"));
    if (size > LARGEST_DOWNLOAD) {
      await response.body.cancel();
      throw new Error(`At ${format.bytes(size)}, this model is too large for the browser. Fetch it with: ${command}`);
    }
    say(byId("doing"), `Downloading ${format.bytes(size)}…`);
    const archive = await response.blob().catch(() => Promise.reject(new Error(`The download broke off. Try again, or use: ${command}`)));
    save(archive, `${id}${step === null ? "" : `-step-${step}`}${merged ? "-merged" : ""}${gguf ? `-${gguf}` : ""}.tar`);
  });
}

let writtenSources = [];

function downloadWrittenRows(button, id) {
  return act(button, "Downloading the rows that the model wrote…", async () => {
    for (const source of writtenSources) {
      const response = await request(`${jobPath(id)}/synthesized?${new URLSearchParams({ source })}`);
      save(await response.blob(), `${source}.jsonl`);
    }
  });
}

export function connectActions(id, onChange) {
  // The first click changes which buttons there are, so the second of a double click would press another one.
  const ignoreRepeat = (event) => event.detail > 1 && (event.stopPropagation(), event.preventDefault());
  byId("actions").addEventListener("click", ignoreRepeat, { capture: true });
  const on = (name, handler) => byId(name).addEventListener("click", () => handler(byId(name)));
  const ask = (name) => act(byId(name), null, () => post(`${jobPath(id)}/${name}`).then(onChange));
  on("pause", () => ask("pause"));
  on("resume", () => ask("resume"));
  on("cancel", () => byId("cancel-dialog").showModal());
  on("keep", () => byId("cancel-dialog").close());
  on("confirm-cancel", () => {
    byId("cancel-dialog").close();
    ask("cancel");
  });
  on("download", (button) => downloadModel(button, id));
  on("download-merged", (button) => downloadModel(button, id, { merged: true }));
  on("written-rows", (button) => downloadWrittenRows(button, id));
  byId("again").href = `/new?from=${encodeURIComponent(id)}`;
  byId("further").href = `/new?further=${encodeURIComponent(id)}`;
  byId("evaluate").href = `/evaluations?job=${encodeURIComponent(id)}`;
}

export function showActions(job) {
  const isOurs = !job.output; // A run that was started elsewhere is resumed there, and keeps its own files.
  const hasModel = isOurs && job.status === "succeeded";
  writtenSources = (job.spec.sources ?? []).filter((source) => source.synthesize).map((source) => source.name);
  const offered = {
    pause: !isFinished(job) && job.status !== "paused" && !job.stopping,
    resume: isOurs && (job.status === "paused" || job.status === "failed"),
    cancel: !isFinished(job) && job.stopping !== "cancel",
    further: hasModel,
    evaluate: hasModel,
    "written-rows": isOurs && writtenSources.length > 0,
    download: hasModel,
    gguf: hasModel && !job.spec.model.factory,
    hub: hasModel && !job.spec.model.factory,
    "download-merged": hasModel && job.spec.tune?.method !== "full" && !job.spec.model.factory,
  };
  for (const [name, isOffered] of Object.entries(offered)) byId(name).hidden = !isOffered;
  // Resuming cannot mend a wrong spec or wrong data.
  byId("resume").classList.toggle("primary", !job.user_error);
  byId("again").classList.toggle("primary", job.user_error);
}
