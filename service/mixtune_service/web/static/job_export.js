// Taking a job's model elsewhere: as a GGUF file, or to the Hub.

import { get, jobPath, persistently, post, sleep } from "./api.js";
import { byId, el, fill, say } from "./dom.js";
import { act, downloadModel } from "./job_actions.js";

const TYPES = { q8_0: "q8_0: half the size, almost no loss", q4_k_m: "q4_k_m: a third of the size, some loss", f16: "f16: not quantised" };

const field = (id, label, control, hint) => el("div.field", el("label", { for: id }, label), control, el("p.hint", hint));
const choice = (id, label) => el("p", el("label.choice", el("input", { id, type: "checkbox" }), label));

/** A dialog, and the button that opens it. `action` gets that button. */
function offer(name, label, title, verb, action, ...content) {
  const button = el("button", { id: name, type: "button", hidden: true, onclick: () => dialog.showModal() }, label);
  const actions = el("div.actions", el("button", { type: "button", onclick: () => dialog.close() }, "Close"), el("button.primary", verb));
  const form = el("form", { method: "dialog", onsubmit: () => action(button) }, el("h2", { id: `${name}-title` }, title), content, actions);
  const dialog = el("dialog", { id: `${name}-dialog`, "aria-labelledby": `${name}-title` }, form);
  byId("download").before(button);
  byId("job").after(dialog);
}

async function push(id) {
  const body = { repo: byId("hub-repo").value, public: byId("hub-public").checked, with_system_prompt: byId("hub-prompt").checked };
  say(byId("pushed"), null);
  let task = await post(`${jobPath(id)}/pushes`, body);
  while (task.status === "queued" || task.status === "running") {
    await sleep(1);
    task = await persistently(() => get(`${jobPath(id)}/pushes/${task.id}`));
  }
  if (!task.result) throw new Error(task.error);
  const { repo, url, warnings } = task.result;
  fill(byId("pushed"), `On the Hub, ${task.result.private ? "private" : "public"}: `, el("a", { href: url }, repo), `. ${warnings.join(" ")}`);
  byId("pushed").hidden = false;
}

export function connectExports(id) {
  const types = el("select", { id: "gguf-type" }, Object.entries(TYPES).map(([value, text]) => el("option", { value }, text)));
  const download = (button) => downloadModel(button, id, { gguf: types.value });
  const cost = "Its README says what quantising cost on your held-out rows, and how to run it.";
  offer("gguf", "Download GGUF", "A file for llama.cpp and Ollama", "Download", download, field("gguf-type", "Type", types, cost));

  const repo = el("input", { id: "hub-repo", type: "text", required: true, placeholder: "owner/name", autocomplete: "off", spellcheck: "false" });
  offer(
    "hub",
    "Push to the Hub",
    "Push to the Hugging Face Hub",
    "Push",
    (button) => act(button, "Pushing the model…", () => push(id)),
    field("hub-repo", "Repository", repo, "It needs your team's secret HF_TOKEN, with the right to write. None of your rows goes up."),
    choice("hub-public", "Public: everyone can download it"),
    choice("hub-prompt", "Include the system prompt of the rows"),
  );
  byId("doing").before(el("p.note", { id: "pushed", role: "status", hidden: true }));
}
