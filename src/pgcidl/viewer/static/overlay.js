// Drawing over the tissue. A `view` has the slide pixel at the top left, and screen pixels per slide pixel.

export const LEFT_OUT = "#000";

/** The red of a colour such as #b2182b, by which the factors' pixels are told apart. */
export const redOf = (colour) => parseInt(colour.slice(1, 3), 16);

/** The canvas's cleared context, and the view in its own pixels. */
function prepared(canvas, view) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((n) => Math.round(n * devicePixelRatio));
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.clearRect(0, 0, width, height);
  return [context, { ...view, scale: (view.scale * width) / canvas.clientWidth }];
}

/**
 * Draw a layer from layers.js, and over it the tiles that are `leftOut`, or `unused` for their quality.
 * The tile in row `bare` is left uncovered, to be looked at.
 */
export function drawMap(canvas, screenView, tiles, layer, { opacity, leftOut, bare, unused }) {
  const [context, view] = prepared(canvas, screenView);
  if (!layer || !canvas.width || !canvas.height) return;
  context.globalAlpha = layer.contours ? 1 : opacity;
  if (layer.picture?.naturalWidth) {
    const { naturalWidth, naturalHeight } = layer.picture;
    const cell = layer.cell * view.scale;
    context.imageSmoothingEnabled = !layer.contours;
    context.drawImage(layer.picture, -view.x * view.scale, -view.y * view.scale, naturalWidth * cell, naturalHeight * cell);
  } else if (!layer.picture) drawTiles(context, view, tiles, layer.groups);
  if (layer.contours) toContours(context, layer, opacity);
  Object.assign(context, { globalAlpha: 1, globalCompositeOperation: "destination-out" });
  if (bare !== undefined) drawTiles(context, view, tiles, [["#000", [bare]]]);
  Object.assign(context, { globalAlpha: 0.6, globalCompositeOperation: "source-over" });
  drawTiles(context, view, tiles, [[LEFT_OUT, leftOut]]);
  for (const group of unused) drawTiles(context, view, group, [[group.colour, group.x.keys()]]);
}

/**
 * Turn areas of the three factors' `colours` into contours and a tint, so that the tissue stays readable.
 * The second factor's contour is dashed, for readers who cannot tell the colours apart.
 * An unsure answer's tint is hatched.
 */
function toContours(context, { contours: colours, isHatched }, opacity) {
  const { width, height } = context.canvas;
  const picture = context.getImageData(0, 0, width, height);
  const bytes = picture.data;
  const areas = new Uint32Array(bytes.buffer).slice();
  const reds = colours.map(redOf);
  const across = Math.round(2 * devicePixelRatio);
  const dash = 5 * devicePixelRatio;
  const tints = [2, 2, 3].map((power) => 255 * opacity ** power);
  for (let y = 0, at = 0; y < height; y++) {
    for (let x = 0; x < width; x++, at++) {
      const here = areas[at];
      if (!here) continue;
      const factor = reds.indexOf(bytes[4 * at]);
      const left = x < across ? here : areas[at - across];
      const right = x + across >= width ? here : areas[at + across];
      const above = areas[at - across * width] ?? here;
      const below = areas[at + across * width] ?? here;
      const isEdge = factor === 2 ? !(left && right && above && below) : left !== here || right !== here || above !== here || below !== here;
      const isGap = Math.floor((x + y) / dash) % 2;
      if (!isEdge) bytes[4 * at + 3] = isHatched && isGap ? 0 : (tints[factor] ?? 0);
      else if (factor === 1 && isGap) bytes.fill(255, 4 * at, 4 * at + 3);
    }
  }
  context.putImageData(picture, 0, 0);
}

function drawTiles(context, { x, y, scale }, tiles, groups) {
  const { canvas } = context;
  for (const [colour, rows] of groups) {
    context.fillStyle = colour;
    for (const row of rows) {
      // Whole pixels leave no seams between neighbours.
      const left = Math.round((tiles.x[row] - x) * scale);
      const top = Math.round((tiles.y[row] - y) * scale);
      const right = Math.round((tiles.x[row] + tiles.side - x) * scale);
      const bottom = Math.round((tiles.y[row] + tiles.side - y) * scale);
      if (right > 0 && bottom > 0 && left < canvas.width && top < canvas.height) {
        context.fillRect(left, top, Math.max(1, right - left), Math.max(1, bottom - top));
      }
    }
  }
}

/** `lines` has [colour, rings] pairs. A ring is x, y, x, y... in slide pixels. */
export function drawRings(canvas, screenView, lines) {
  const [context, { x, y, scale }] = prepared(canvas, screenView);
  for (const [colour, rings] of lines) {
    const path = new Path2D();
    for (const ring of rings) path.addPath(pathOf(ring), new DOMMatrix([scale, 0, 0, scale, -x * scale, -y * scale]));
    for (const [strokeStyle, width] of [["#000", 4], [colour, 2]]) {
      Object.assign(context, { strokeStyle, lineWidth: width * devicePixelRatio, lineJoin: "round" }).stroke(path);
    }
  }
}

function pathOf(ring) {
  const path = new Path2D();
  for (let at = 0; at < ring.length; at += 2) path.lineTo(ring[at], ring[at + 1]);
  path.closePath();
  return path;
}

export const rectangle = (left, top, right, bottom) => [left, top, right, top, right, bottom, left, bottom];

/** The width and height of a ring. */
export function extentOf(ring) {
  return [0, 1].map((axis) => {
    const values = ring.filter((_, at) => at % 2 === axis);
    return Math.max(...values) - Math.min(...values);
  });
}

/** A stroke that goes around something is that shape. One that only crosses is a rectangle's diagonal. */
export function regionOf(stroke) {
  const [startX, startY] = stroke;
  const [endX, endY] = stroke.slice(-2);
  const gap = Math.hypot(endX - startX, endY - startY);
  return gap > 0.9 * Math.hypot(...extentOf(stroke)) ? rectangle(startX, startY, endX, endY) : stroke;
}

/** The rows of the tiles that have one of these factors, or their centre in one of these regions. */
export function rowsWithin(tiles, factors, regions) {
  const context = new OffscreenCanvas(1, 1).getContext("2d");
  const paths = regions.map(pathOf);
  const isDrawn = (x, y) => paths.some((path) => context.isPointInPath(path, x + tiles.side / 2, y + tiles.side / 2));
  return [...tiles.x.keys()].filter((row) => factors.has(tiles.factor?.[row]) || isDrawn(tiles.x[row], tiles.y[row]));
}
