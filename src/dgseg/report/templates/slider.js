for (const figure of document.querySelectorAll(".example")) {
  const slider = figure.querySelector("input");
  const stops = [...figure.querySelectorAll("button")];
  const update = () => {
    figure.style.setProperty("--position", slider.value);
    figure.style.setProperty("--divider", slider.value % 1);
    slider.setAttribute("aria-valuetext", stops[Math.round(slider.value)].textContent);
    stops.forEach((stop, index) => stop.setAttribute("aria-pressed", Math.abs(index - slider.value) < 1));
  };
  slider.addEventListener("input", update);
  stops.forEach((stop, index) => stop.addEventListener("click", () => {
    slider.value = index;
    update();
  }));
  update();
}
