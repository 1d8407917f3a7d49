// Files that are chosen or dropped. Each becomes what its part of the form is for: data, the model or the corpus.

import { upload } from "./api.js";
import { byId, el, fill } from "./dom.js";
import { currentSpec, draft, edit, update } from "./draft.js";
import { filenameOf, remember } from "./files.js";
import { chosenFolder, dropped, withDocumentsJoined } from "./folders.js";
import { corpusOf, sourcesOf } from "./settings.js";

const USES = {
  data: addData,
  model: (file) => edit({ kind: "setting", key: "model", value: file.id }),
  corpus: (file) => edit({ kind: "corpus", value: file.id }),
};
const NO_PLACE = "Drop a file on the part of the form that it is for: your data, the model or the general corpus.";

let isLeaving = false;

const notesOf = (use) => byId(`${use}-uploads`);

/** A file with the name of an earlier one is taken to be its mended version. `together` came with it. */
function addData(file, together) {
  const spec = currentSpec();
  const isEarlierTask = (source) => source.weight === 0 && new URLSearchParams(location.search).has("further");
  const paths = sourcesOf(spec).flatMap((source) => (source === corpusOf(spec) || isEarlierTask(source) ? [] : [source.path, source.eval_path]));
  const old = paths.findLast((path) => filenameOf(path) === file.filename && !together.includes(path));
  if (!old) return edit({ kind: "addFile", file });
  edit({ kind: "replaceFile", old, id: file.id });
  const onclick = () => {
    note.remove();
    edit({ kind: "replaceFile", old: file.id, id: old }, { kind: "addFile", file });
  };
  const keepBoth = el("button.plain", { type: "button", onclick }, "Keep both");
  const note = notesOf("data").appendChild(el("p.hint", `${file.filename} has replaced the earlier file of that name.`, keepBoth));
}

async function receive(given, use) {
  const [files, notes, together] = [withDocumentsJoined(given), notesOf(use), []];
  for (const old of notes.querySelectorAll(":scope > p")) old.remove();
  if (use !== "data" && files.length > 1) return notes.append(el("p.field-error", "This takes one file. Drop a folder to give several."));
  update({ uploading: [...draft.uploading, ...files.map((file) => file.name)] });
  for (const file of files) {
    const bar = el("progress", { value: 0, "aria-label": "Uploaded" });
    const line = notes.appendChild(el("div.hint", `Uploading ${file.name}`, bar));
    const stored = await upload(file, (fraction) => (bar.value = fraction)).catch((error) => {
      const cause = error.status ? error.message : "It cannot be read, or the service does not answer.";
      line.before(el("p.field-error", `${file.name} was not uploaded. ${cause}`));
    });
    line.remove();
    if (isLeaving) return;
    if (stored) {
      remember(stored);
      USES[use](stored, together);
      together.push(stored.id);
    }
    update({ uploading: draft.uploading.toSpliced(draft.uploading.indexOf(file.name), 1) });
  }
}

export function connectUploads() {
  const broken = (name) => el("p.field-error", `${name} was not uploaded, because the page was left. Add it again.`);
  fill(notesOf("data"), draft.uploading.map(broken));
  update({ uploading: [] });
  addEventListener("beforeunload", (event) => draft.uploading.length && event.preventDefault());
  addEventListener("pagehide", () => (isLeaving = true));

  const zones = [...document.querySelectorAll("[data-takes]")];
  for (const zone of zones) {
    for (const input of zone.querySelectorAll("[type=file]")) {
      input.addEventListener("change", () => {
        receive(input.webkitdirectory ? chosenFolder([...input.files]) : [...input.files], zone.dataset.takes);
        input.value = "";
      });
    }
  }
  // The whole page takes a drop: the browser would answer a near miss by leaving it.
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      const zone = zones.find((one) => one.contains(event.target));
      for (const one of zones) one.classList.toggle("awaiting", type === "dragover" && one === zone);
      if (type !== "drop") return;
      const refuse = (message) => notesOf("data").appendChild(el("p.field-error", message)).scrollIntoView({ block: "nearest" });
      if (!zone) return refuse(NO_PLACE);
      dropped(event.dataTransfer).then((files) => receive(files, zone.dataset.takes), (error) => refuse(`The folder cannot be read. ${error.message}`));
    });
  }
}
