// One zoomable picture of the slide, with one model's map on it.
import { factorAt, hasTypes, layerOf } from "./layers.js";
import { LEFT_OUT, drawMap, drawRings, extentOf, rectangle, regionOf } from "./overlay.js";
import { run } from "./run.js";
import { ask, element, fromTemplate, signed, swatch } from "./support.js";
import { typeAt } from "./types.js";

const TILES_ACROSS = 5; // after flying to one
const LEAST_STROKE_PX = 3; // on the screen: anything smaller was a click
const OUTLINE = "#ffe600";

export class Pane extends EventTarget {
  #viewer;
  #image;
  #map;
  #layer;
  #stroke; // the one that is being drawn
  #chosen; // the tile that was flown to or picked, which the map leaves bare
  #leftOut = new Set();
  #regions = [];
  #strokes = [];
  #look = { opacity: 0, hasOutline: true, hasMarks: true };
  #hovers = 0;
  #shown = 0;
  #click; // the timer of one that may still become a double click

  /**
   * Events: "grab" when the reader takes hold of it, "move", "resize", "lost" if a picture fails,
   * "region" with the drawn ring, and "pick" with the row of a tile whose like is wanted.
   */
  constructor(parent) {
    super();
    this.root = fromTemplate("pane");
    parent.append(this.root);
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
      this.#endHover();
      this.dispatchEvent(new Event("move"));
    });
    this.#viewer.addHandler("canvas-key", (event) => {
      event.preventDefaultAction = event.originalEvent.key !== "0"; // others would turn the slide under its map
    });
    this.#viewer.addHandler("canvas-click", ({ quick, originalEvent }) => {
      if (!quick) return;
      const point = this.#slidePoint(originalEvent);
      this.#click = setTimeout(() => this.#pick(point), this.#viewer.dblClickTimeThreshold);
    });
    for (const type of ["canvas-press", "canvas-double-click"]) this.#viewer.addHandler(type, () => clearTimeout(this.#click));
    this.#viewer.addHandler("after-resize", () => this.dispatchEvent(new Event("resize")));
    this.#viewer.addHandler("tile-load-failed", () => this.dispatchEvent(new Event("lost")));
    this.#viewer.canvas.ariaLabel = "The slide";
    this.#viewer.canvas.role = "img";
    for (const type of ["pointerdown", "wheel", "focusin"]) {
      this.root.addEventListener(type, () => this.#grabbed(), { capture: true, passive: true });
    }
    this.root.addEventListener("pointermove", (event) => this.#hover(event));
    this.root.addEventListener("pointerleave", () => this.#endHover());
    const { viewport } = this.#viewer;
    const [closer, further, whole] = this.#part("zoom").children;
    closer.onclick = () => viewport.zoomBy(2).applyConstraints();
    further.onclick = () => viewport.zoomBy(0.5).applyConstraints();
    whole.onclick = () => viewport.goHome();
    this.#listenForStrokes(this.#part("marks"));
  }

  /** Show nothing. A stroke that is being drawn ends here, while it is still this slide's. */
  clear() {
    this.#endStroke();
    this.#endHover();
    clearTimeout(this.#click);
    this.#shown++;
    this.#image = undefined;
    this.#map = undefined;
    this.#layer = undefined;
    this.#chosen = undefined;
    this.#part("model").textContent = "";
    this.#viewer.close();
    this.setLeftOut([], []);
  }

  /** After `clear`. `image` is undefined if there is none, and `place` is as `this.place`. */
  async show(slide, image, map, title, place) {
    const shown = this.#shown;
    this.#part("model").textContent = title;
    if (!image) return;
    const { width, height, tileSize, tileOverlap } = image;
    const maxLevel = Math.max(0, Math.ceil(Math.log2(Math.max(width, height) / tileSize)));
    const getTileUrl = (level, x, y) => `api/slides/${slide}/tiles/${maxLevel - level}/${x}/${y}`;
    await new Promise((resolve) => {
      this.#viewer.addOnceHandler("open", resolve);
      this.#viewer.open({ width, height, tileSize, tileOverlap, minLevel: 0, maxLevel, getTileUrl });
    });
    if (shown !== this.#shown) return;
    this.#image = image;
    this.#map = map;
    if (place) this.goTo(place, true);
    else if (map?.window) this.#showWindow(map.window);
  }

  /** Fill the view with a region's part of the slide. */
  #showWindow([left, top, right, bottom]) {
    const { viewport } = this.#viewer;
    viewport.fitBounds(viewport.imageToViewportRectangle(left, top, right - left, bottom - top), true);
  }

  destroy() {
    this.#viewer.destroy();
    this.root.remove();
  }

  /** `preview` is as in `Painting`. */
  setLayer(key, preview) {
    this.#layer = this.#map?.tiles && layerOf(this.#map, key, preview);
    this.#layer?.picture?.addEventListener("load", () => this.#draw(), { once: true });
    this.#endHover();
    this.#chosen = undefined;
    this.#draw();
    this.#showLegend();
  }

  /** The map's `opacity`, and whether it `hasOutline` as given and `hasMarks` as the reader drew them. */
  setLook(look) {
    this.#look = look;
    this.#part("legend").hidden = !look.opacity;
    this.#draw();
    this.#showLegend();
  }

  setStrokes(strokes) {
    this.#strokes = strokes;
    this.#drawMarks();
  }

  setLeftOut(rows, regions) {
    this.#leftOut = new Set(rows);
    this.#regions = regions;
    this.#draw();
    this.#showLegend();
  }

  /** Draw the map over the tile that was flown to again. */
  cover() {
    if (!this.#chosen) return;
    this.#chosen = undefined;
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
    this.cover();
    viewport.zoomBy(factor).panBy(step).applyConstraints();
  }

  readCentre() {
    const { left, top, width, height } = this.root.getBoundingClientRect();
    this.#hover({ clientX: left + width / 2, clientY: top + height / 2 });
  }

  pickCentre() {
    if (this.#image) this.#pick([this.place.x, this.place.y]);
  }

  /** Draw the middle third of the view as a region. */
  drawBox() {
    if (!this.#map?.tiles || !run.hasAnswers) return;
    const { x, y, width } = this.place;
    const detail = rectangle(x - width / 6, y - width / 6, x + width / 6, y + width / 6);
    this.dispatchEvent(new CustomEvent("region", { detail }));
  }

  flyTo(row) {
    if (!this.#image || !this.#map.tiles) return;
    const { side, x, y } = this.#map.tiles;
    this.#choose(row);
    this.dispatchEvent(new Event("grab"));
    this.goTo({ x: x[row] + side / 2, y: y[row] + side / 2, width: TILES_ACROSS * side }, false);
  }

  #choose(row) {
    const { side, x, y } = this.#map.tiles;
    this.#chosen = { row, ring: rectangle(x[row], y[row], x[row] + side, y[row] + side) };
    this.#draw();
  }

  #pick(point) {
    const row = hasTypes(this.#map) ? this.#rowAt(point) : -1;
    if (row < 0) return;
    this.#choose(row);
    this.dispatchEvent(new CustomEvent("pick", { detail: row }));
  }

  #grabbed() {
    this.cover();
    this.dispatchEvent(new Event("grab"));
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
    const { left, top } = this.root.getBoundingClientRect();
    const { x, y, scale } = this.#view;
    return [x + (clientX - left) / scale, y + (clientY - top) / scale];
  }

  get #outline() {
    return (this.#look.hasOutline && this.#map?.outline) || [];
  }

  #draw() {
    const layer = this.#layer;
    const { opacity } = this.#look;
    const unused = this.#map?.unused ?? [];
    const look = { opacity, leftOut: this.#leftOut, bare: this.#chosen?.row, unused };
    drawMap(this.#part("map"), this.#view, this.#map?.tiles, opacity && layer, look);
    // Red cannot be told from eosin, so the tissue loses its colour as the map comes up.
    this.#part("tissue").style.filter = layer ? `grayscale(${2 * opacity})` : "";
    this.#drawMarks();
    this.#drawScaleBar(this.#view.scale);
  }

  #showLegend() {
    const layer = this.#layer;
    const entries = [];
    if (this.#outline.length) entries.push({ colour: OUTLINE, name: "Given outline" });
    if (layer && this.#leftOut.size) entries.push({ colour: LEFT_OUT, name: "Left out" });
    if (layer) entries.push(...(this.#map.unused ?? []));
    const lines = entries.map(({ colour, name }) => element("div", {}, swatch(colour), name));
    this.#part("legend").replaceChildren(...(layer?.legend ?? []), ...lines);
  }

  #drawMarks() {
    const lines = [[OUTLINE, this.#outline]];
    if (this.#image && this.#look.hasMarks) {
      for (const { key, colour } of run.factors) {
        lines.push([colour, this.#strokes.filter(({ factor }) => factor === key).map(({ ring }) => ring)]);
      }
      lines.push(["#fff", this.#regions]);
      if (this.#chosen) lines.push(["#fff", [this.#chosen.ring]]);
    }
    if (this.#stroke) lines.push(["#fff", [regionOf(this.#stroke)]]);
    drawRings(this.#part("marks"), this.#view, lines);
  }

  #drawScaleBar(scale) {
    const bar = this.#part("scale");
    const mpp = this.#image?.mpp;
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
    let found;
    const isOnLegend = event.target?.closest(".legend");
    if (this.#layer && !event.buttons && !isOnLegend) found = this.#layer.picture ? await this.#cellAt(point) : this.#tileAt(point);
    if (asked !== this.#hovers) return;
    box.hidden = !found;
    if (box.hidden) return;
    const kinds = [found.factor, typeAt(this.#map, this.#rowAt(point))];
    if (this.#layer.showsTypes) kinds.reverse();
    const heading = kinds.filter(Boolean).map(({ colour, name }) => element("b", {}, swatch(colour), name));
    const { lines } = found;
    box.replaceChildren(...heading, ...lines.map((line) => element("div", {}, line)));
    const { left, top, width, height } = this.root.getBoundingClientRect();
    box.style.left = `${Math.min(event.clientX - left + 14, width - box.offsetWidth)}px`;
    box.style.top = `${Math.min(event.clientY - top + 14, height - box.offsetHeight)}px`;
  }

  #endHover() {
    this.#hovers++; // so that a cell's late answer shows nothing
    this.#part("hover").hidden = true;
  }

  /** The row of the tile at a point, or -1. */
  #rowAt([x, y]) {
    const { tiles } = this.#map;
    const isUnder = (left, row) => x >= left && x < left + tiles.side && y >= tiles.y[row] && y < tiles.y[row] + tiles.side;
    return tiles.x.findLastIndex(isUnder);
  }

  #tileAt(point) {
    const { tiles, probabilities } = this.#map;
    const row = this.#rowAt(point);
    if (row < 0) return undefined;
    if (!tiles.score) return { lines: [] };
    const lines = [`Heatmap: ${signed((this.#layer.values ?? tiles.score)[row])}`];
    for (const name of Object.keys(probabilities)) {
      const column = tiles[`contribution_${name}`];
      if (column?.some(Boolean)) lines.push(`Contribution to ${name}: ${signed(column[row])}`);
    }
    return { factor: run.factors[(this.#layer.preview?.tiles ?? tiles.factor)?.[row]], lines };
  }

  async #cellAt(point) {
    const { path, fine, tiles } = this.#map;
    const [column, row] = point.map((px) => Math.floor(px / fine.cell));
    const isOnSlide = Math.min(...point) >= 0 && point[0] < this.#image.width && point[1] < this.#image.height;
    if (!isOnSlide) return undefined;
    const previewed = this.#layer.preview && factorAt(this.#layer.picture, column, row);
    const { factor, score } = await ask(`${path}/cells/${column}/${row}`);
    if (typeof score !== "number") return undefined;
    return { factor: previewed ?? (tiles.factor && run.factors[factor]), lines: [`Heatmap: ${signed(score)}`] };
  }

  #listenForStrokes(canvas) {
    canvas.onpointerdown = (event) => {
      if (!this.#image || event.button) return;
      canvas.setPointerCapture(event.pointerId);
      this.#stroke = this.#slidePoint(event);
    };
    canvas.onpointermove = (event) => {
      if (!this.#stroke) return;
      this.#stroke.push(...this.#slidePoint(event));
      this.#drawMarks();
    };
    canvas.onlostpointercapture = () => this.#endStroke();
    canvas.onwheel = (event) => {
      event.preventDefault();
      this.#viewer.canvas.dispatchEvent(new WheelEvent("wheel", event)); // which lies underneath
    };
  }

  #endStroke() {
    const stroke = this.#stroke;
    if (!stroke) return;
    this.#stroke = undefined;
    this.#drawMarks();
    const isClick = Math.hypot(...extentOf(stroke)) * this.#view.scale < LEAST_STROKE_PX;
    if (!isClick) this.dispatchEvent(new CustomEvent("region", { detail: regionOf(stroke) }));
  }
}
