// The live dashboard. The kernel sends HTML, and this patches the page with it: elements that
// were replaced ten times a second would lose clicks, scrolling, selections and open rows.

const PARTS = ["heading", "graph", "table", "log"];

function patchChildren(old, fresh) {
  const olds = [...old.childNodes];
  const news = [...fresh.childNodes];
  news.forEach((node, index) => (olds[index] ? patch(olds[index], node) : old.append(node)));
  olds.slice(news.length).forEach((node) => node.remove());
}

function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old.dataset?.task !== fresh.dataset?.task) {
    old.replaceWith(fresh);
  } else if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
  } else if (!(old.hasAttribute("data-output") && fresh.hasAttribute("data-output"))) {
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || value === old.getAttribute(name)) continue; // the reader's choice
      if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    patchChildren(old, fresh);
  }
}

function fill(element, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  patchChildren(element, template.content);
}

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function addStopButtons(model, parent) {
  if (!model.get("receives_clicks")) {
    add(parent, "span", { textContent: "To stop, interrupt the kernel." });
    return;
  }
  const stop = add(parent, "button", {
    textContent: "Stop",
    title: "Start nothing new, and let running tasks finish",
    onclick() {
      stop.disabled = true;
      model.send({ do: "stop" });
    },
  });
  add(parent, "button", {
    textContent: "Stop now",
    title: "Cancel coroutines, kill processes and abandon threads",
    onclick: () => model.send({ do: "stop now" }),
  });
}

function showBookmarks(model, parent, forms) {
  const open = new Map(model.get("bookmarks").map((each) => [JSON.stringify(each), each]));
  for (const [key, form] of forms) {
    if (!open.has(key)) {
      form.remove();
      forms.delete(key);
    }
  }
  for (const [key, bookmark] of open) {
    if (forms.has(key)) continue; // somebody may be typing in it
    const [name, task] = bookmark;
    const form = add(parent, "form", { className: "flownb-bookmark" });
    const label = add(form, "label", { textContent: `${task} waits at “${name}”` });
    const field = add(label, "input", { type: "text" });
    // The second click of a double one may land on the next bookmark's button.
    const button = add(form, "button", { textContent: "Resume", onclick: (e) => e.detail < 2 });
    // JupyterLab keeps Enter from submitting a form.
    form.onkeydown = (event) => {
      if (event.key !== "Enter" || event.isComposing) return;
      event.preventDefault();
      form.requestSubmit();
    };
    form.onsubmit = (event) => {
      event.preventDefault();
      model.send({ do: "resume", bookmark, text: field.value });
      field.disabled = button.disabled = true;
    };
    forms.set(key, form);
  }
}

function render({ model, el }) {
  const root = add(el, "div", { className: "flownb flownb-live jp-RenderedHTMLCommon" });
  const top = add(root, "div", { className: "flownb-top" });
  const parts = { heading: add(top, "div") };
  addStopButtons(model, add(top, "div", { className: "flownb-controls" }));
  const bookmarks = add(root, "div");
  for (const name of PARTS) parts[name] ??= add(root, "div");

  const rows = () => [...parts.table.querySelectorAll("tr[data-task]")];
  const rowOf = (task) => rows().find((row) => row.dataset.task === task);
  const forms = new Map();
  const painters = {
    ...Object.fromEntries(PARTS.map((name) => [name, () => fill(parts[name], model.get(name))])),
    bookmarks: () => showBookmarks(model, bookmarks, forms),
    outputs() {
      for (const [task, html] of model.get("outputs")) {
        const place = rowOf(task)?.querySelector("[data-output]");
        if (place) fill(place, html || "No output yet.");
      }
    },
  };
  for (const [name, paint] of Object.entries(painters)) {
    model.on(`change:${name}`, paint);
    paint();
  }

  root.addEventListener("click", ({ target }) => {
    const task = target.closest("[data-task]");
    if (!task || target.closest("details")) return; // a summary opens by itself
    const details = rowOf(task.dataset.task)?.querySelector("details");
    if (!details) return;
    const fromAfar = !parts.table.contains(task);
    details.open = fromAfar || !details.open;
    if (fromAfar) details.scrollIntoView({ block: "center" });
  });
  const askForOutputs = () => {
    const open = rows().filter((row) => row.querySelector("details").open);
    model.send({ do: "open", tasks: open.map((row) => row.dataset.task) });
  };
  parts.table.addEventListener("toggle", askForOutputs, true);
}

export default { render };
