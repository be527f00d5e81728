// Reads JupyterLab's live notebook for the kernel, and keeps flownb's outputs in it up to date.
// All use of Lab's own objects is here. Where they are missing, this does nothing.

const TYPING_MS = 400;

function initialize({ model }) {
  const context = model.widget_manager?.context;
  const kernel = context?.sessionContext?.session?.kernel;
  const notebook = context?.model;
  if (!kernel || !notebook?.sharedModel?.cells) return;

  let version, timer;
  let edited = true;

  function report() {
    clearTimeout(timer);
    timer = null;
    if (!edited) return;
    const cells = notebook.sharedModel.cells.map((cell) => {
      cell.changed.connect(onCellChange);
      const text = cell.cell_type === "code" ? cell.getSource() : "";
      return [cell.getId(), text, cell.getMetadata("tags") ?? []];
    });
    edited = false;
    version = Math.random().toString(36);
    try {
      model.send({ do: "page", version, name: context.path.split("/").pop(), cells });
    } catch {
      withdraw(); // the kernel has gone
    }
  }

  function onEdit() {
    edited = true;
    timer ??= setTimeout(report, TYPING_MS);
  }

  function onCellChange(_, change) {
    if (change.sourceChange || change.metadataChange?.has("tags")) onEdit();
  }

  function onRename() {
    edited = true;
    report();
  }

  // Each request names the version that it was sent from, so it cannot overtake an edit.
  function requestExecute(content, disposeOnDone, metadata) {
    report();
    const send = Object.getPrototypeOf(kernel).requestExecute;
    return send.call(kernel, content, disposeOnDone, { ...metadata, flownbPage: version });
  }

  function put({ data, metadata }, evenIfAbsent) {
    const view = metadata.flownb_view;
    const place = notebook.sharedModel.cells.findIndex((cell) => cell.getId() === view.cell);
    const outputs = place < 0 ? null : notebook.cells.get(place).outputs;
    if (!outputs) return;
    const viewAt = (index) => outputs.get(index).metadata?.flownb_view;
    const indexes = [...Array(outputs.length).keys()];
    const index = indexes.find((index) => viewAt(index)?.id === view.id);
    const output = { output_type: "display_data", data, metadata };
    // Trust is by cell, and must not be given to what else the file had there.
    if (evenIfAbsent && !outputs.trusted) {
      outputs.clear();
      outputs.trusted = true;
      outputs.add(output);
    } else if (index === undefined && evenIfAbsent) {
      // The file was saved before this execution of the cell.
      if (!indexes.some((index) => viewAt(index)?.turn === view.turn)) outputs.clear();
      outputs.add(output);
    } else if (index !== undefined) {
      if (JSON.stringify(outputs.get(index).data) !== JSON.stringify(data)) outputs.set(index, output);
    }
  }

  function onMessage(_, { header, content }) {
    if (header.msg_type !== "update_display_data" || !content.metadata?.flownb_view) return;
    setTimeout(() => put(content, false)); // after Lab has had its own try
  }

  const links = [
    [notebook.cells.changed, onEdit],
    [context.pathChanged, onRename],
    [kernel.iopubMessage, onMessage],
  ];

  function withdraw() {
    clearTimeout(timer);
    for (const [signal, slot] of links) signal.disconnect(slot);
    for (const cell of notebook.sharedModel.cells) cell.changed.disconnect(onCellChange);
    if (kernel.requestExecute === requestExecute) delete kernel.requestExecute;
  }

  for (const [signal, slot] of links) signal.connect(slot);
  kernel.requestExecute = requestExecute;
  model.on("comm_live_update", withdraw);
  model.on("msg:custom", (output) => put(output, true));
  report();
  model.send({ do: "greet" });
  return withdraw;
}

export default { initialize };
