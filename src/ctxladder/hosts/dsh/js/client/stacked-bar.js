// The parts of a context window as a stacked bar with a legend. With `onSelect`, a click on a
// segment or on its legend entry selects that part, and a second click deselects it.
function StackedBar({ parts, selectedName, onSelect }) {
  const getColorAttributes = (part) => ({ 'data-kind': part.kind, 'data-name': part.name })

  /** Returns undefined if `part` cannot be selected. Free space (kind "room") has no text to show. */
  function getClickHandler(part) {
    if (!onSelect || part.kind === 'room') return undefined
    return () => onSelect(part.name === selectedName ? null : part.name)
  }

  function renderSegment(part) {
    const onClick = getClickHandler(part)
    return h('span', {
      ...getColorAttributes(part),
      key: part.name,
      style: { flexGrow: part.tokens },
      title: `${part.label}: ${formatCount(part.tokens)}`,
      onClick,
      'data-selectable': Boolean(onClick),
      'data-dimmed': Boolean(selectedName) && part.name !== selectedName,
    })
  }

  function renderLegendEntry(part) {
    const onClick = getClickHandler(part)
    const buttonProps = onClick && { type: 'button', onClick, 'aria-pressed': part.name === selectedName }
    return h(onClick ? 'button' : 'span', { key: part.name, className: 'ctxl-legend-entry', ...buttonProps },
      h('i', getColorAttributes(part)), part.label, span('muted', formatCount(part.tokens)))
  }

  return div('stacked-bar',
    h('div', { className: 'ctxl-bar', 'aria-hidden': true }, parts.map(renderSegment)),
    div('legend', parts.map(renderLegendEntry)))
}
