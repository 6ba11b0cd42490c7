// Updates the page in place, so that it stays live while text is selected or something has focus.

/** Whether `old` can be made into `wanted`. Elements with a `data-id` pair only with their like.
 * @type {(old: Node, wanted: Node) => boolean} */
const isLike = (old, wanted) => old.nodeName === wanted.nodeName && old.dataset?.id === wanted.dataset?.id;

/** @type {(old: Node, wanted: Node) => void} */
function update(old, wanted) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== wanted.data) old.data = wanted.data;
    return;
  }
  old.getAttributeNames().filter((name) => !wanted.hasAttribute(name)).forEach((name) => old.removeAttribute(name));
  for (const { name, value } of wanted.attributes) {
    if (old.getAttribute(name) === value) continue;
    // The page's policy forbids a style attribute, but not the same through the style object.
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  morph(old, [...wanted.childNodes]);
}

/** Gives `box` children equal to `wanted`, keeping the nodes that it can.
 * @type {(box: Node, wanted: Node[]) => void} */
export function morph(box, wanted) {
  const spare = [...box.childNodes];
  const children = wanted.map((node) => {
    const at = spare.findIndex((old) => isLike(old, node));
    if (at < 0) return node;
    update(spare[at], node);
    return spare.splice(at, 1)[0];
  });
  spare.forEach((node) => node.remove());
  if (children.every((node, at) => node === box.childNodes[at])) return;
  // A node that is moved loses its focus and its selection, so the others move around it.
  const isInUse = (node) => node.contains(document.activeElement) || node.contains(getSelection().anchorNode);
  const at = children.findIndex(isInUse);
  if (at < 0) return box.replaceChildren(...children);
  children[at].before(...children.slice(0, at));
  children[at].after(...children.slice(at + 1));
}
