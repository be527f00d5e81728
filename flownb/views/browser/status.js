// Reveals the buttons of this kernel's status lines and sweeps, and reports clicks on them.

const EVENTS = ["pointerdown", "click"];

function initialize({ model }) {
  const ours = `button[data-flownb-session="${model.get("session")}"]`;
  const style = document.head.appendChild(document.createElement("style"));
  style.textContent = `${ours} { display: inline-block !important; }`;

  // A live line may be redrawn while the pointer is down, so only the keyboard waits for a click.
  function clicked({ target, type, detail, button: which }) {
    const button = target.closest?.(ours);
    if (!button || which || (type === "click" && detail)) return;
    try {
      model.send({ do: button.textContent, line: button.dataset.flownbLine });
    } catch {
      withdraw(); // the kernel has gone
    }
  }

  function withdraw() {
    style.remove();
    for (const type of EVENTS) document.removeEventListener(type, clicked, true);
  }

  for (const type of EVENTS) document.addEventListener(type, clicked, true);
  model.on("comm_live_update", withdraw);
  return withdraw;
}

export default { initialize };
