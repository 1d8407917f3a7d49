// Answers that were corrected in the playground, as rows to train on. The browser keeps them, for each job.

import { byId, el, fill, save } from "./dom.js";
import * as format from "./format.js";

const answer = (content) => ({ role: "assistant", content });
// Earlier answers are context: nobody has said that they are right.
const asContext = (message) => (message.role === "assistant" ? { ...message, weight: 0 } : message);

const ROWS = {
  rows: ({ asked, right }) => ({ messages: [...asked.map(asContext), answer(right)] }),
  pairs: ({ asked, right, wrong }) => wrong && { prompt: asked, chosen: [answer(right)], rejected: [answer(wrong)] },
};

/** Returns a function that stores `{id, asked, wrong, right}`, in place of an earlier one with its id. */
export function connectCorrections(jobId) {
  const storedAs = `mixtune-corrections ${jobId}`;
  const stored = () => JSON.parse(localStorage.getItem(storedAs)) ?? [];
  const without = (id) => stored().filter((other) => other.id !== id);

  function store(corrections) {
    if (corrections.length) localStorage.setItem(storedAs, JSON.stringify(corrections));
    else localStorage.removeItem(storedAs);
    show();
  }

  function show() {
    const item = ({ id, asked, right }) =>
      el("li", el("span.clipped.quiet", asked.at(-1).content), el("span.clipped", right), el("button.plain", { type: "button", onclick: () => store(without(id)) }, "Remove"));
    byId("corrections").hidden = !stored().length;
    fill(byId("corrections-count"), format.counted(stored().length, "correction"));
    byId("corrections-list").replaceChildren(...stored().map(item));
  }

  for (const [kind, rowOf] of Object.entries(ROWS)) {
    // Two answers to one question may have been given the same correction.
    const lines = () => new Set(stored().map(rowOf).filter(Boolean).map((row) => `${JSON.stringify(row)}\n`));
    byId(`save-${kind}`).addEventListener("click", () => save(new Blob([...lines()]), `${jobId}-corrected-${kind}.jsonl`));
  }
  addEventListener("storage", show);
  show();
  return (correction) => store([...without(correction.id), ...(correction.right === correction.wrong ? [] : [correction])]);
}
