// Drawing over the tissue. A `view` has the slide pixel at the top left, and screen pixels per slide pixel.

/** The canvas's cleared context, and the view in its own pixels. */
function prepared(canvas, view) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((n) => Math.round(n * devicePixelRatio));
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = canvas.getContext("2d");
  context.clearRect(0, 0, width, height);
  return [context, { ...view, scale: (view.scale * width) / canvas.clientWidth }];
}

/** The tile in row `bare` is left uncovered, to be looked at. */
export function drawTiles(canvas, screenView, tiles, groups, bare) {
  const [context, { x, y, scale }] = prepared(canvas, screenView);
  for (const [colour, rows] of groups) {
    context.fillStyle = colour;
    for (const row of rows) {
      // Whole pixels leave no seams between neighbours.
      const left = Math.round((tiles.x[row] - x) * scale);
      const top = Math.round((tiles.y[row] - y) * scale);
      const right = Math.round((tiles.x[row] + tiles.side - x) * scale);
      const bottom = Math.round((tiles.y[row] + tiles.side - y) * scale);
      if (row !== bare && right > 0 && bottom > 0 && left < canvas.width && top < canvas.height) {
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

/** A stroke that goes around something is that shape. One that only crosses is a rectangle's diagonal. */
export function regionOf(stroke) {
  const [xs, ys] = [0, 1].map((axis) => stroke.filter((_, at) => at % 2 === axis));
  const span = (values) => Math.max(...values) - Math.min(...values);
  const gap = Math.hypot(xs.at(-1) - xs[0], ys.at(-1) - ys[0]);
  return gap > 0.9 * Math.hypot(span(xs), span(ys)) ? rectangle(xs[0], ys[0], xs.at(-1), ys.at(-1)) : stroke;
}

/** The rows of the tiles that have one of these factors, or their centre in one of these regions. */
export function rowsWithin(tiles, factors, regions) {
  const context = new OffscreenCanvas(1, 1).getContext("2d");
  const paths = regions.map(pathOf);
  const isDrawn = (x, y) => paths.some((path) => context.isPointInPath(path, x + tiles.side / 2, y + tiles.side / 2));
  return [...tiles.x.keys()].filter((row) => factors.has(tiles.factor?.[row]) || isDrawn(tiles.x[row], tiles.y[row]));
}
