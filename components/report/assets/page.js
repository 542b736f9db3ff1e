// The values under the pointer. Everything else on the page works without a script.
const pointer = Object.assign(document.createElement("div"), { className: "pointer" });
const box = pointer.appendChild(Object.assign(document.createElement("div"), { className: "reading" }));

for (const plot of document.querySelectorAll(".plot")) {
  const lastStep = Number(plot.dataset.lastStep);
  const curves = [...plot.querySelectorAll("g")].map((group) => ({ group, readings: JSON.parse(group.dataset.readings) }));
  const all = curves.flatMap((curve) => curve.readings);
  if (!all.length) continue;

  plot.addEventListener("pointermove", (event) => {
    const area = plot.getBoundingClientRect();
    const step = ((event.clientX - area.left) / area.width) * lastStep;
    const distance = ([first, last]) => Math.abs((first + last) / 2 - step);
    const [first, last] = all.reduce((best, reading) => (distance(reading) < distance(best) ? reading : best));
    const middle = (first + last) / 2;

    box.textContent = first === last ? `step ${first}` : `steps ${first} to ${last}`;
    for (const { group, readings } of curves) {
      const reading = readings.find(([from, to]) => from <= last && first <= to);
      if (!reading) continue;
      const textContent = [group.dataset.name, reading[2]].filter(Boolean).join(": ");
      box.append(Object.assign(document.createElement("div"), { className: group.getAttribute("class"), textContent }));
    }
    box.classList.toggle("leftward", middle > lastStep / 2);
    pointer.style.left = `${(100 * middle) / lastStep}%`;
    plot.append(pointer);
  });
  plot.addEventListener("pointerleave", () => pointer.remove());
}
