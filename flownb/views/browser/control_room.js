// Puts a live control room wherever this kernel has left a place for one. The controls are made
// once, so they keep their focus and their clicks; the kernel sends the rest as HTML.

const FILTERS = ["state", "key", "tags", "status"];
const ROOM = `
  <div data-part="top"></div>
  <div class="flownb-bar">
    <select name="state" aria-label="State">
      <option value="">all states</option><option>pending</option><option>deferred</option>
      <option>locked</option><option>completed</option><option>failed</option>
    </select>
    <input name="key" aria-label="Key" placeholder="key" size="12">
    <input name="tags" aria-label="Tags" placeholder="tags: +vip;-test">
    <input name="status" aria-label="Status" placeholder="status" size="12">
    <label hidden><input name="reveal" type="checkbox"> Reveal</label>
    <span class="flownb-gap"></span>
    <button name="retry all" title="Those that match the filters">Retry failed</button>
    <button name="confirm" hidden></button><button name="cancel" hidden>Cancel</button>
    <button name="pause">Pause</button><button name="resume" hidden>Resume</button>
  </div>
  <div role="alert"></div>
  <div data-part="table"></div>
  <div class="flownb-bar">
    <button name="previous" aria-label="Previous page">‹</button>
    <button name="next" aria-label="Next page">›</button>
    <span data-part="position"></span>
    <span class="flownb-gap" role="status"></span>
    <label>Item <input name="item" type="number" min="1"></label>
    <button name="retry">Retry</button>
    <label>Priority <input name="value" type="number"></label>
    <button name="priority">Set priority</button>
  </div>
  <div data-part="detail"></div>`;

function mount(place, ask) {
  const room = place.dataset.flownbRoom;
  const root = Object.assign(document.createElement("div"), {
    className: "flownb-live flownb-room",
    innerHTML: ROOM,
  });
  for (const each of root.querySelectorAll("[name]")) {
    each.dataset.lmSuppressShortcuts = "true"; // or JupyterLab takes `d d` for "delete the cell"
  }
  const hideSaved = root.appendChild(document.createElement("style"));
  hideSaved.textContent = `[data-flownb-saved="${room}"] { display: none; }`;
  const control = (name) => root.querySelector(`[name="${name}"]`);
  const number = (name) => (control(name).value === "" ? null : Number(control(name).value));
  const shown = {};
  let page = 0;
  let timer;

  async function poll(action = {}) {
    clearTimeout(timer);
    const view = { page, item: number("item"), reveal: control("reveal").checked };
    for (const name of FILTERS) view[name] = control(name).value;
    const answer = await ask({ room, view, ...action });
    if (answer.gone) return root.remove();
    if (action.do) root.querySelector("[role=status]").textContent = answer.message;
    paint(answer, view);
    if (!root.parentNode) place.replaceChildren(root);
    wait(answer.wait);
  }

  function wait(seconds) {
    clearTimeout(timer);
    timer = setTimeout(() => (root.offsetParent && !document.hidden ? poll() : wait(1)), seconds * 1000);
  }

  function paint(answer, view) {
    root.querySelector("[role=alert]").textContent = answer.problem;
    for (const part of root.querySelectorAll("[data-part]")) {
      const name = part.dataset.part;
      const html = answer[name] ?? ""; // after a problem, nothing stale or revealed is left
      if (html !== shown[name]) part.innerHTML = shown[name] = html;
    }
    if (answer.pages && view.page === page) page = Math.min(page, answer.pages - 1);
    control("previous").disabled = page === 0;
    control("next").disabled = !(page + 1 < answer.pages);
    control("pause").hidden = answer.paused;
    control("resume").hidden = !answer.paused;
    control("key").hidden = !answer.keyed;
    control("confirm").hidden = control("cancel").hidden = !answer.offered;
    control("confirm").textContent = `Yes, retry ${answer.offered}`;
    control("reveal").parentNode.hidden = !answer.encrypted;
    control("retry").disabled = control("priority").disabled = view.item === null;
  }

  root.addEventListener("click", ({ target, detail }) => {
    if (target.tagName !== "BUTTON" || (target.name === "confirm" && detail > 1)) return;
    const step = { previous: -1, next: 1 }[target.name];
    page = Math.max(0, page + (step ?? 0));
    poll(step ? {} : { do: target.name, priority: number("value") });
  });
  // Not "click", which is lost if the table is redrawn while the button is down.
  root.addEventListener("pointerdown", ({ target }) => {
    const row = target.closest("[data-item]");
    if (!row) return;
    control("item").value = row.dataset.item;
    poll();
  });
  control("value").addEventListener("keydown", ({ key }) => {
    if (key === "Enter") control("priority").click();
  });
  root.addEventListener("input", ({ target }) => {
    if (FILTERS.includes(target.name)) page = 0;
    wait(0.25);
  });
  poll();
  return () => {
    clearTimeout(timer);
    root.remove();
  };
}

function initialize({ model }) {
  const mounted = new Map();
  const waiting = new Map();

  function ask(request) {
    const ticket = Math.random();
    return new Promise((resolve) => {
      waiting.set(ticket, resolve);
      try {
        model.send({ ...request, ticket });
      } catch {
        withdraw(); // the kernel has gone
      }
    });
  }

  function scan() {
    for (const [place, unmount] of mounted) {
      if (place.isConnected) continue;
      unmount();
      mounted.delete(place);
    }
    for (const place of document.querySelectorAll("[data-flownb-room]")) {
      const ours = place.dataset.flownbRoom.startsWith(model.get("session"));
      if (ours && !mounted.has(place)) mounted.set(place, mount(place, ask));
    }
  }

  function withdraw() {
    clearInterval(scanning);
    mounted.forEach((unmount) => unmount());
  }

  const scanning = setInterval(scan, 300);
  model.on("comm_live_update", withdraw);
  model.on("msg:custom", (answer) => {
    waiting.get(answer.ticket)?.(answer);
    waiting.delete(answer.ticket);
  });
  return withdraw;
}

export default { initialize };
