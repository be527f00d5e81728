// Reveals the Run buttons of this kernel's status lines, reports clicks on them, and redraws
// the lines that a reloaded page would not.

function initialize({ model }) {
  const ours = `button[data-flownb-session="${model.get("session")}"]`;
  const style = document.head.appendChild(document.createElement("style"));
  style.textContent = `
    ${ours} {
      display: inline-block !important;
      margin-right: 6px;
      padding: 0 10px;
      border: 1px solid rgba(128, 128, 128, 0.55);
      border-radius: 4px;
      background: rgba(128, 128, 128, 0.1);
      color: inherit;
      font: inherit;
      line-height: 1.4;
      cursor: pointer;
    }
    ${ours}:hover { background: rgba(128, 128, 128, 0.25); }`;

  function clicked({ target }) {
    const button = target.closest?.(ours);
    if (!button) return;
    try {
      model.send({ do: "run", line: button.closest("[data-flownb-line]").dataset.flownbLine });
    } catch {
      withdraw(); // the kernel has gone
    }
  }

  function withdraw() {
    style.remove();
    document.removeEventListener("click", clicked);
  }

  document.addEventListener("click", clicked);
  model.on("comm_live_update", withdraw);
  model.on("msg:custom", ({ line, html }) => {
    for (const old of document.querySelectorAll(`[data-flownb-line="${line}"]`)) old.outerHTML = html;
  });
  model.send({ do: "greet" });
  return withdraw;
}

export default { initialize };
