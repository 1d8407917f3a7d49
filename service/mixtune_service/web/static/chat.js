// One answer from /v1/chat/completions, as it streams.

import { request, sleep } from "./api.js";

const BROKE_OFF = "The answer broke off. Ask again.";

/** Calls `onText` with each piece, and `onWait` while the model is not ready. Gives the reason why the answer ended. */
export async function streamAnswer(body, { signal, onWait, onText }) {
  const reader = (await taken(body, signal, onWait)).body.pipeThrough(new TextDecoderStream()).getReader();
  const hangUp = () => reader.cancel().catch(() => {});
  signal.addEventListener("abort", hangUp);
  if (signal.aborted) hangUp();
  let [rest, finish] = ["", null];
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done) return finish ?? Promise.reject(new Error(BROKE_OFF));
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.replace(/^data: /, "")).filter((data) => data !== "[DONE]")) {
      const { error, choices } = JSON.parse(data);
      if (error) throw new Error(error.message);
      onText(choices[0].delta.content ?? "");
      finish ??= choices[0].finish_reason;
    }
  }
}

/** Each request waits only briefly, so that the page can say what the model is doing. */
async function taken(body, signal, onWait) {
  const options = { method: "POST", body: JSON.stringify({ ...body, stream: true }), headers: { "Content-Type": "application/json" }, patient: true };
  for (;;) {
    try {
      return await request("/v1/chat/completions?wait=1", options);
    } catch (error) {
      if (error.status !== 503) throw error;
      signal.throwIfAborted();
      onWait(error.message);
      await sleep(0.5);
      signal.throwIfAborted();
    }
  }
}
