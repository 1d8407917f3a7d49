// A folder, or several documents, as one .tar file to upload. The archive only refers to the files, and copies none.

const BLOCK = 512;
const DOCUMENT = /\.(pdf|docx?|pptx?|odt|odp|rtf|epub|x?html?|md|markdown)$/i;

const bytesOf = (text) => new TextEncoder().encode(text);
const padding = (size) => new Uint8Array((BLOCK - (size % BLOCK)) % BLOCK);
const isHidden = (path) => path.split("/").some((part) => part.startsWith("."));

function header(size, type) {
  const block = new Uint8Array(BLOCK);
  const fields = { 0: "file", 100: "0000644", 124: (size % 8 ** 11).toString(8), 136: "0", 148: " ".repeat(8), 156: type, 257: "ustar\u000000" };
  for (const [at, text] of Object.entries(fields)) block.set(bytesOf(text), Number(at));
  block.set(bytesOf(`${block.reduce((sum, byte) => sum + byte).toString(8).padStart(6, "0")}\0`), 148);
  return block;
}

/** It begins with its own length, digits included. */
function record(key, value) {
  const rest = bytesOf(` ${key}=${value}\n`).length;
  return `${rest + String(rest + String(rest).length).length} ${key}=${value}\n`;
}

/** `members` are pairs of a path and a file. An extended header holds any name and any size. */
function packed(name, members) {
  const parts = members.filter(([path]) => !isHidden(path)).flatMap(([path, file]) => {
    const records = bytesOf(record("path", path) + record("size", file.size));
    return [header(records.length, "x"), records, padding(records.length), header(file.size, "0"), file, padding(file.size)];
  });
  return new File([...parts, new Uint8Array(2 * BLOCK)], `${name}.tar`);
}

/** The files of a folder that was chosen. */
export function chosenFolder(files) {
  const paths = files.map((file) => file.webkitRelativePath.split("/"));
  return files.length ? [packed(paths[0][0], files.map((file, index) => [paths[index].slice(1).join("/"), file]))] : [];
}

async function membersOf(folder, prefix = "") {
  const [reader, members] = [folder.createReader(), []];
  for (let entries; (entries = await new Promise((...ends) => reader.readEntries(...ends))).length; ) {
    for (const entry of entries.filter(({ name }) => !isHidden(name))) {
      if (entry.isDirectory) members.push(...(await membersOf(entry, `${prefix}${entry.name}/`)));
      else members.push([prefix + entry.name, await new Promise((...ends) => entry.file(...ends))]);
    }
  }
  return members;
}

/** What was dropped. Call it before any `await`: the browser then forgets the drop. */
export function dropped({ items }) {
  const found = [...items].filter(({ kind }) => kind === "file").map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  return Promise.all(found.map(async ([entry, file]) => (entry?.isDirectory ? packed(entry.name, await membersOf(entry)) : file)));
}

/** Documents that come together are one source. */
export function withDocumentsJoined(files) {
  const documents = files.filter((file) => DOCUMENT.test(file.name));
  if (documents.length < 2) return files;
  const name = `${documents[0].name.replace(DOCUMENT, "").slice(0, 50)} and ${documents.length - 1} more`;
  return [packed(name, documents.map((file) => [file.name, file])), ...files.filter((file) => !documents.includes(file))];
}
