// The one way that elements are made. A string only ever becomes text.

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** An element such as "td.number". A plain object in first place gives its properties. */
export function h(spelling, ...children) {
  const [tag, ...classes] = spelling.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  element.append(...present(children));
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...present(children));
}

/** A colour of the present theme, for a canvas. */
export function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}
