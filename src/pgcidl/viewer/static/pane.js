// One zoomable picture of the slide, with one model's map on it.
import { layerOf } from "./layers.js";
import { LEFT_OUT, drawMap, drawRings, rectangle, regionOf } from "./overlay.js";
import { ask, element, fromTemplate, signed, swatch } from "./support.js";

const TILES_ACROSS = 5; // after flying to one

export class Pane extends EventTarget {
  #viewer; #image; #map; #layer; #stroke; #chosen; #factors;
  #leftOut = new Set();
  #regions = [];
  #strokes = [];
  #outlined = true;
  #opacity = 0;
  #hovers = 0;

  /** Events: "grab" when the reader takes hold of it, "move", "resize", "lost" if a picture fails, and "region" with the drawn ring. */
  constructor(parent, factors) {
    super();
    this.#factors = factors;
    parent.append((this.root = fromTemplate("pane")));
    this.#viewer = OpenSeadragon({
      element: this.#part("tissue"),
      drawer: "canvas",
      showNavigationControl: false,
      animationTime: 0.6,
      immediateRender: true,
      imageLoaderLimit: 4,
      timeout: 300_000,
      maxZoomPixelRatio: 8,
      gestureSettingsMouse: { clickToZoom: false, dblClickToZoom: true },
    });
    this.#viewer.addHandler("update-viewport", () => this.#draw());
    this.#viewer.addHandler("viewport-change", () => {
      this.#part("hover").hidden = true;
      this.dispatchEvent(new Event("move"));
    });
    this.#viewer.addHandler("canvas-key", (event) => {
      event.preventDefaultAction = event.originalEvent.key !== "0"; // others would turn the slide under its map
    });
    this.#viewer.addHandler("after-resize", () => this.dispatchEvent(new Event("resize")));
    this.#viewer.addHandler("tile-load-failed", () => this.dispatchEvent(new Event("lost")));
    this.#viewer.canvas.ariaLabel = "The slide";
    this.#viewer.canvas.role = "img";
    for (const type of ["pointerdown", "wheel", "focusin"]) {
      this.root.addEventListener(type, () => this.dispatchEvent(new Event("grab")), { capture: true, passive: true });
    }
    this.root.addEventListener("pointermove", (event) => this.#hover(event));
    this.root.addEventListener("pointerleave", () => {
      this.#hovers++; // so that a cell's late answer shows nothing
      this.#part("hover").hidden = true;
    });
    const [[closer, further, whole], { viewport }] = [this.#part("zoom").children, this.#viewer];
    closer.onclick = () => viewport.zoomBy(2).applyConstraints();
    further.onclick = () => viewport.zoomBy(0.5).applyConstraints();
    whole.onclick = () => viewport.goHome();
    this.#listenForStrokes(this.#part("marks"));
  }

  /** `image` or `map` is undefined if there is none. `place` is as `this.place`. */
  async show(slide, image, map, model, place) {
    [this.#image, this.#map, this.#layer, this.#chosen] = [];
    this.#part("model").textContent = model;
    this.#viewer.close();
    this.#draw();
    if (!image) return;
    const { width, height, tileSize, tileOverlap } = image;
    const maxLevel = Math.max(0, Math.ceil(Math.log2(Math.max(width, height) / tileSize)));
    const getTileUrl = (level, x, y) => `api/slides/${slide}/tiles/${maxLevel - level}/${x}/${y}`;
    await new Promise((resolve) => {
      this.#viewer.addOnceHandler("open", resolve);
      this.#viewer.open({ width, height, tileSize, tileOverlap, minLevel: 0, maxLevel, getTileUrl });
    });
    [this.#image, this.#map] = [image, map];
    if (place) this.goTo(place, true);
  }

  destroy() {
    this.#viewer.destroy();
    this.root.remove();
  }

  /** `painting` has the reader's strokes, and the preview that they give. */
  setLayer(key, painting) {
    this.#layer = this.#map?.tiles && layerOf(this.#map, key, this.#factors, painting?.factors);
    this.#layer?.picture?.addEventListener("load", () => this.#draw());
    this.#strokes = painting?.strokes ?? [];
    this.#draw();
  }

  setLook(opacity, outlined) {
    this.#opacity = opacity;
    this.#part("legend").hidden = !opacity;
    this.#outlined = outlined;
    this.#draw();
  }

  setLeftOut(rows, regions) {
    [this.#leftOut, this.#regions] = [new Set(rows), regions];
    this.#draw();
  }

  /** The centre and the width of what is seen, in slide pixels. */
  get place() {
    if (!this.#image) return undefined;
    const seen = this.#viewer.viewport.getBounds(true).times(this.#image.width);
    return { ...seen.getCenter(), width: seen.width };
  }

  goTo({ x, y, width }, immediately) {
    if (!this.#image) return;
    const { viewport } = this.#viewer;
    viewport.zoomTo(this.#image.width / width, null, immediately);
    viewport.panTo(new OpenSeadragon.Point(x, y).divide(this.#image.width), immediately);
  }

  /** Zoom by a factor, and move by eighths of the view. */
  move(factor, across = 0, down = 0) {
    const { viewport } = this.#viewer;
    const step = new OpenSeadragon.Point(across, down).times(viewport.getBounds().width / 8);
    viewport.zoomBy(factor).panBy(step).applyConstraints();
  }

  readCentre() {
    const { left, top, width, height } = this.root.getBoundingClientRect();
    this.#hover({ clientX: left + width / 2, clientY: top + height / 2 });
  }

  /** Draw the middle third of the view as a region. */
  drawBox() {
    if (!this.#map?.tiles) return;
    const { x, y, width } = this.place;
    const detail = rectangle(x - width / 6, y - width / 6, x + width / 6, y + width / 6);
    this.dispatchEvent(new CustomEvent("region", { detail }));
  }

  flyTo(row) {
    const { side, x, y } = this.#map.tiles;
    this.#chosen = { row, ring: rectangle(x[row], y[row], x[row] + side, y[row] + side) };
    this.dispatchEvent(new Event("grab"));
    this.goTo({ x: x[row] + side / 2, y: y[row] + side / 2, width: TILES_ACROSS * side }, false);
  }

  #part(name) {
    return this.root.querySelector(`:scope > .${name}`);
  }

  get #view() {
    const { viewport } = this.#viewer;
    const seen = viewport.getBounds(true).times(this.#image?.width ?? 1);
    return { x: seen.x, y: seen.y, scale: viewport.getContainerSize().x / seen.width };
  }

  #slidePoint({ clientX, clientY }) {
    const [{ left, top }, { x, y, scale }] = [this.root.getBoundingClientRect(), this.#view];
    return [x + (clientX - left) / scale, y + (clientY - top) / scale];
  }

  #draw() {
    const [view, layer] = [this.#view, this.#layer];
    const look = { opacity: this.#opacity, leftOut: this.#leftOut, bare: this.#chosen?.row, unused: this.#map?.unused ?? [] };
    drawMap(this.#part("map"), view, this.#map?.tiles, this.#opacity && layer, look);
    // Red cannot be told from eosin, so the tissue loses its colour as the map comes up.
    this.#part("tissue").style.filter = layer ? `grayscale(${2 * this.#opacity})` : "";
    const outline = (this.#outlined && this.#map?.outline) || [];
    const marks = this.#image ? [...this.#regions, this.#chosen?.ring, this.#stroke && regionOf(this.#stroke)] : [];
    const painted = this.#factors.map(({ key, colour }) => [colour, this.#strokes.filter(({ factor }) => factor === key).map(({ ring }) => ring)]);
    drawRings(this.#part("marks"), view, [["#ffe600", outline], ...(this.#image ? painted : []), ["#fff", marks.filter(Boolean)]]);
    const extras = [[outline.length, "#ffe600", "Given outline"], [layer && this.#leftOut.size, LEFT_OUT, "Left out"]];
    extras.push(...look.unused.map(({ colour, name }) => [layer, colour, name]));
    const entries = extras.filter(([shown]) => shown).map(([, colour, name]) => element("div", {}, swatch(colour), name));
    this.#part("legend").replaceChildren(...(layer?.legend ?? []), ...entries);
    this.#drawScaleBar(view.scale);
  }

  #drawScaleBar(scale) {
    const [bar, mpp] = [this.#part("scale"), this.#image?.mpp];
    bar.hidden = !mpp;
    if (!mpp) return;
    const room = (150 * mpp) / scale;
    const power = 10 ** Math.floor(Math.log10(room));
    const microns = power * ([5, 2].find((step) => step * power <= room) ?? 1);
    bar.textContent = microns >= 1000 ? `${microns / 1000} mm` : `${Number(microns.toPrecision(1))} µm`;
    bar.style.width = `${(microns / mpp) * scale}px`;
  }

  async #hover(event) {
    const box = this.#part("hover");
    const asked = ++this.#hovers;
    const point = this.#slidePoint(event);
    const found = event.buttons || !this.#layer ? undefined : this.#layer.picture ? await this.#cellAt(point) : this.#tileAt(point);
    if (asked !== this.#hovers) return;
    box.hidden = !found;
    if (box.hidden) return;
    const { factor, lines } = found;
    const heading = factor ? [element("b", {}, swatch(factor.colour), factor.name)] : [];
    box.replaceChildren(...heading, ...lines.map((line) => element("div", {}, line)));
    const { left, top, width, height } = this.root.getBoundingClientRect();
    box.style.left = `${Math.min(event.clientX - left + 14, width - box.offsetWidth)}px`;
    box.style.top = `${Math.min(event.clientY - top + 14, height - box.offsetHeight)}px`;
  }

  #tileAt([x, y]) {
    const { tiles, probabilities } = this.#map;
    const isUnder = (left, row) => x >= left && x < left + tiles.side && y >= tiles.y[row] && y < tiles.y[row] + tiles.side;
    const row = tiles.x.findLastIndex(isUnder);
    if (row < 0) return undefined;
    const lines = [`Heatmap: ${signed((this.#layer.values ?? tiles.score)[row])}`];
    for (const name of Object.keys(probabilities)) {
      const column = tiles[`contribution_${name}`];
      if (column?.some(Boolean)) lines.push(`Contribution to ${name}: ${signed(column[row])}`);
    }
    return { factor: this.#factors[tiles.factor?.[row]], lines };
  }

  async #cellAt(point) {
    const { path, fine, tiles } = this.#map;
    const [column, row] = point.map((px) => Math.floor(px / fine.cell));
    const isOnSlide = Math.min(...point) >= 0 && point[0] < this.#image.width && point[1] < this.#image.height;
    const { factor, score } = !isOnSlide ? {} : await ask(`${path}/cells/${column}/${row}`);
    if (typeof score !== "number") return undefined;
    return { factor: tiles.factor && this.#factors[factor], lines: [`Heatmap: ${signed(score)}`] };
  }

  #listenForStrokes(canvas) {
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.#stroke = this.#slidePoint(event);
    };
    canvas.onpointermove = (event) => {
      if (!this.#stroke) return;
      this.#stroke.push(...this.#slidePoint(event));
      this.#draw();
    };
    canvas.onlostpointercapture = () => {
      const stroke = this.#stroke;
      this.#stroke = undefined;
      if (stroke.length > 2) this.dispatchEvent(new CustomEvent("region", { detail: regionOf(stroke) }));
    };
  }
}
