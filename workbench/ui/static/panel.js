// Shows the HTML that Python renders, and reports what the user does. It follows the reports' views.js, and knows these attributes:
//   data-name="x"       a field, whose value is sent as x       data-set='{"x": "1"}'  a click sets values
//   data-do="run"       a click runs an action                  data-with='{...}'      its arguments
//   data-upload="x"     a file input that fills x               data-copy              copies the <pre> beside it
//   data-hover='{...}'  tells the value under the pointer        data-progress          shows the present step of the work
//   data-in-place       a button within it is answered there, so the page does not scroll to the bar
const CHUNK_BYTES = 1 << 21; // Jupyter silently drops a message of more than 10 MiB
const TYPING_MS = 250;
const SILENCE_MS = 8000; // While work goes on, the kernel sends its clock every second.
const SILENT = "The kernel does not answer. It may be busy with a cell. If it was restarted, this panel is dead: run its cell again, and find what was finished under Saved result.";

// Changes `old` into `fresh` in place, so that focus, scrolling and a slider being dragged all survive.
function morph(old, fresh, stamp) {
  const wanted = [...fresh.childNodes];
  const key = (node) => `${node.nodeName} ${node.dataset?.name ?? node.dataset?.key ?? ""}`;
  const keys = new Set(wanted.map(key));
  for (const node of [...old.childNodes]) if (!keys.has(key(node))) node.remove();
  wanted.forEach((node, index) => {
    const present = old.childNodes[index];
    if (!present || key(present) !== key(node)) old.insertBefore(node, present ?? null);
    else if (node.nodeType === Node.ELEMENT_NODE) update(present, node, stamp);
    else if (present.data !== node.data) present.data = node.data;
  });
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
}

function update(node, fresh, stamp) {
  // Python has not seen the latest edit yet, so the field keeps it.
  const { value, checked } = node.editedAt > stamp ? node : fresh;
  for (const { name } of [...node.attributes]) {
    if (!fresh.hasAttribute(name) && name !== "open") node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value && name !== "open") node.setAttribute(name, value);
  }
  if (!node.dataset.chart) morph(node, fresh, stamp); // views.js draws what is inside a chart
  if (node.dataset.name && node.type === "checkbox") node.checked = checked;
  else if (node.dataset.name && node.value !== value) node.value = value;
}

// A relative link would save JupyterLab's own page.
function save(name, data) {
  const link = element("a", { download: name, href: URL.createObjectURL(new Blob([data])) });
  document.body.append(link); // VS Code saves only a link whose click reaches the body
  link.click();
  link.remove();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

async function copy(button) {
  const source = button.closest("[data-copyable]").querySelector("pre");
  try {
    await navigator.clipboard.writeText(source.textContent);
    button.textContent = "Copied";
  } catch { // no clipboard on plain http
    source.closest("details")?.setAttribute("open", "");
    getSelection().selectAllChildren(source);
    button.textContent = "Press Ctrl+C";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

// The cell of a picture that a pointer event is over, as pictures.py describes them.
function cellAt(area, { clientX, clientY }) {
  if (area.parsed?.text !== area.dataset.hover) area.parsed = { text: area.dataset.hover, ...JSON.parse(area.dataset.hover) };
  const { cells, count, span, across, down, label, slices, also } = area.parsed, box = area.getBoundingClientRect();
  const within = (list, share, size) => list[Math.max(0, Math.min(list.length - 1, Math.floor(share * size)))];
  const line = within(cells, (clientY - box.top) / box.height, count[0]);
  const [row, column, value] = within(line, span[0] + ((span[1] - span[0]) * (clientX - box.left)) / box.width, count[1]);
  const canGo = slices && ["channel", "token"].includes(across);
  return {
    text: `${down ? `${down} ${row}, ` : ""}${across} ${column}: ${label} ${value}${canGo ? `\nclick to see this ${across}` : ""}`,
    set: canGo ? { ...also, [`${slices}.${across}`]: column + 1 } : null, // A slider's first place is "auto".
  };
}

function render({ model, el }) {
  const view = Math.random().toString(36).slice(2);
  const root = element("div", { className: "wb wbp" });
  root.dataset.lmSuppressShortcuts = "true"; // or "d d" on a button would delete the cell
  const silent = element("p", { className: "wb-warning wbp-silent", role: "alert", hidden: true }, SILENT);
  const tip = element("div", { className: "wb-tip", hidden: true });
  root.append(silent);
  el.append(root);
  const answers = new Map(), refreshViews = startViews(root);
  let stamp = 0, edits = {}, timer, silence, isAnsweredInPlace = false, live = false; // a notebook that was saved may have no kernel to answer
  const nextStamp = () => (stamp = Math.max(stamp + 1, Date.now()));

  // Edits that are still waiting go first, so that a button acts on what the user sees.
  function send(message = {}, buffers = []) {
    clearTimeout(timer);
    try {
      model.send({ ...message, set: { ...edits, ...message.set }, view, stamp: nextStamp() }, undefined, buffers);
    } catch { // Jupyter has seen the kernel go.
      silent.hidden = false;
      return;
    }
    edits = {};
    if (live) root.setAttribute("aria-busy", "true");
    expectNews(true);
  }

  // A widget is not always told that its kernel has gone, and then only silence shows it.
  function expectNews(expected) {
    if (!expected) silence = clearTimeout(silence);
    else silence ??= setTimeout(() => (silent.hidden = false), SILENCE_MS);
  }

  const listeners = ["bar", "page"].map((name) => {
    const region = root.appendChild(element("div", { className: `wbp-${name}` }));
    function paint() {
      const template = document.createElement("template");
      template.innerHTML = model.get(name).html ?? "";
      const news = () => region.querySelector(".wbp-alert, .wbp-meter"), before = news();
      const was = root.getBoundingClientRect();
      morph(region, template.content, model.get(name).stamp);
      // A much shorter page would leave the reader looking at the blank space under it.
      const now = root.getBoundingClientRect();
      const wasBeingRead = was.top < 0 && was.bottom > innerHeight / 2;
      if (wasBeingRead && now.height < was.height && now.bottom < innerHeight / 2) root.scrollIntoView();
      silent.hidden = true;
      expectNews(false);
      expectNews(root.querySelector("[data-state=running]"));
      const step = root.querySelector("[data-state=running] > span")?.textContent ?? "";
      for (const each of root.querySelectorAll("[data-progress]")) each.textContent = `${step}…`;
      if (name === "bar") { // a button far down the page has its answer up here
        const isOnlyHere = !isAnsweredInPlace || region.querySelector(".wbp-alert");
        if (news() && news() !== before && isOnlyHere && root.matches(":hover")) region.scrollIntoView({ block: "nearest" });
        return;
      }
      live ||= stamp > 0;
      if (model.get(name).stamp >= stamp) root.removeAttribute("aria-busy");
      refreshViews();
    }
    paint();
    return [`change:${name}`, paint];
  });

  async function upload(files, field) {
    const batch = `${view}${nextStamp()}`;
    const total = files.reduce((sum, file) => sum + file.size, 0) || 1;
    if (files.length) send({ set: { [`uploading.${field}`]: "on" } }); // before a click on Run can overtake it
    let sent = 0;
    for (const file of files) {
      const name = file.webkitRelativePath.replace(/^[^/]*\//, "") || file.name;
      for (let offset = 0; offset === 0 || offset < file.size; offset += CHUNK_BYTES) {
        const chunk = await file.slice(offset, offset + CHUNK_BYTES).arrayBuffer().catch(() => null);
        if (!chunk) return send({ do: "unreadable", with: { name }, set: { [`uploading.${field}`]: "" } });
        const last = file === files.at(-1) && offset + CHUNK_BYTES >= file.size;
        const answer = new Promise((resolve) => answers.set(batch, resolve));
        send({ do: "upload", ask: batch, with: { batch, field, name, offset, last, share: sent / total } }, [chunk]);
        if (!(await answer)) return;
        sent += chunk.byteLength;
      }
    }
  }

  root.addEventListener("input", ({ target }) => {
    if (!target.dataset.name) return;
    edits[target.dataset.name] = target.type === "checkbox" ? (target.checked ? "on" : "") : target.value;
    target.editedAt = nextStamp();
    clearTimeout(timer);
    if (target.matches("textarea, [type=text], [type=search]")) timer = setTimeout(send, TYPING_MS);
    else send();
  });
  root.addEventListener("change", ({ target }) => {
    if (!target.dataset.upload) return;
    upload([...target.files], target.dataset.upload);
    target.value = "";
  });
  for (const name of ["dragenter", "dragover", "dragleave", "drop"]) {
    root.addEventListener(name, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault(); // or the browser would leave the notebook to show the file
      event.stopPropagation();
      event.dataTransfer.dropEffect = "copy";
      root.classList.toggle("wbp-dropping", name === "dragover");
      if (name !== "drop") return;
      // The line of a field that takes uploads gets them. Anywhere else, they are the model.
      const field = event.target.closest(".wbp-line")?.querySelector("[data-upload]")?.dataset.upload ?? "file";
      upload([...event.dataTransfer.files], field);
    });
  }
  root.append(tip);
  root.addEventListener("pointermove", (event) => {
    tip.hidden = !event.target.dataset.hover;
    if (tip.hidden) return;
    const box = root.getBoundingClientRect(), x = event.clientX - box.left, cell = cellAt(event.target, event);
    tip.textContent = cell.text;
    tip.style.translate = `calc(${x}px - ${(100 * x) / box.width}%) calc(${event.clientY - box.top - 10}px - 100%)`;
    event.target.style.cursor = cell.set ? "pointer" : "crosshair";
  });
  root.addEventListener("pointerleave", () => (tip.hidden = true));
  root.addEventListener("click", (event) => {
    const chosen = event.target.dataset.hover && cellAt(event.target, event).set;
    if (chosen) send({ set: chosen });
    const target = event.target.closest("[data-do], [data-set], [data-copy]");
    if (!target) return;
    event.preventDefault();
    if (event.detail > 1 && target.dataset.do) return; // The second click of a double one would hit Stop.
    isAnsweredInPlace = Boolean(target.closest("[data-in-place]"));
    const { do: action, with: args = "{}", set = "{}" } = target.dataset;
    if ("copy" in target.dataset) copy(target);
    else send({ do: action, with: JSON.parse(args), set: JSON.parse(set) });
  });
  root.addEventListener("wb-pick", ({ detail, target }) => {
    const result = target.closest("[data-result]")?.dataset.result;
    send({ do: "pick", with: { ...detail, result: result === undefined ? null : Number(result) } });
  });
  root.addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (key !== "Enter" || event.isComposing) return;
    // JupyterLab cancels Enter within a cell's output, so what the browser would have done is done here.
    if (target.matches("textarea, button, summary, a, tr")) event.preventDefault();
    if (target.matches("textarea")) document.execCommand("insertLineBreak");
    else if (target.matches("button, summary, a, tr")) target.click();
    else if (target.matches("[type=text]")) target.closest(".wbp-line")?.querySelector("[data-do]")?.click();
  });

  listeners.push(["msg:custom", (message, buffers) => {
    if (message.save && message.view === view) save(message.save, buffers[0]);
    answers.get(message.answer)?.(message.ok);
  }]);
  for (const [event, listener] of listeners) model.on(event, listener);
  send();
  return () => listeners.forEach(([event, listener]) => model.off(event, listener));
}

export default { render };
