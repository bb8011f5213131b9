// The tab's chart of request sizes, and the estimated savings. A point has the size that was `sent`
// and the size of the full history (`whole`).

/** Returns up to five ticks from 0 to `maxValue`, spaced by 1, 2 or 5 times a power of ten. */
function computeTicks(maxValue) {
  const magnitude = 10 ** Math.floor(Math.log10(maxValue / 4))
  const interval = [1, 2, 5, 10].map((factor) => factor * magnitude).find((candidate) => maxValue / candidate <= 4.5)
  return Array.from({ length: Math.floor(maxValue / interval) + 1 }, (_, index) => index * interval)
}

/** The SVG is stretched to fit, so ticks and markers are HTML elements, which keep their shape. */
function RequestChart({ t, points, triggerTokens }) {
  const lastPoint = points.at(-1)
  const peakTokens = Math.max(triggerTokens ?? 0, ...points.map((point) => point.sent))
  // The full history is clipped at twice the peak, so that it does not flatten the other line.
  const axisMaxTokens = 1.08 * Math.max(peakTokens, Math.min(lastPoint.whole, 2 * peakTokens))
  const scaleX = (point) => (100 * (point.request - 1)) / (lastPoint.request - 1)
  const scaleY = (tokens) => 100 - (100 * tokens) / axisMaxTokens
  const formatPolyline = (field) => points.map((point) => `${scaleX(point)},${scaleY(point[field])}`).join(' ')
  const compactionPoints = points.filter((point) => point.slept)
  const requestCount = formatCount(lastPoint.request)

  const renderTick = (tokens) =>
    h('span', { key: tokens, className: 'ctxl-tick', style: { top: `${scaleY(tokens)}%` } }, h('b', null, formatShortCount(tokens)))
  const renderMarker = (point) => h('span', {
    key: point.request,
    className: 'ctxl-marker',
    style: { left: `${scaleX(point)}%`, top: `${scaleY(point.sent)}%` },
    title: t('markerTitle', { request: formatCount(point.request), tokens: formatCount(point.sent) }),
  })
  const renderLegendEntry = (kind, label) => span('legend-entry', h('i', { className: `ctxl-swatch-${kind}` }), label)
  const chartLabel = t('chartLabel', { requests: requestCount, compactions: compactionPoints.length })

  return h('figure', { className: 'ctxl-chart' },
    h('div', { className: 'ctxl-plot', role: 'img', 'aria-label': chartLabel },
      computeTicks(axisMaxTokens).map(renderTick),
      h('svg', { viewBox: '0 0 100 100', preserveAspectRatio: 'none' },
        h('polygon', { className: 'ctxl-area', points: `0,100 ${formatPolyline('sent')} 100,100` }),
        triggerTokens && h('line', { className: 'ctxl-trigger', x1: 0, x2: 100, y1: scaleY(triggerTokens), y2: scaleY(triggerTokens) }),
        h('polyline', { className: 'ctxl-full-history', points: formatPolyline('whole') }),
        h('polyline', { className: 'ctxl-sent', points: formatPolyline('sent') })),
      compactionPoints.map(renderMarker)),
    div('axis muted',
      h('span', null, t('requestNumber', { number: 1 })),
      h('span', null, t('requestNumber', { number: requestCount }))),
    h('figcaption', { className: 'ctxl-legend' },
      renderLegendEntry('sent', t('sent')),
      renderLegendEntry('full-history', t('fullHistory', { tokens: formatCount(lastPoint.whole) })),
      triggerTokens && renderLegendEntry('trigger', t('trigger')),
      renderLegendEntry('compaction', t('compaction'))))
}

/** `metric` is "tokens" or "cost". `formatted.saved` has no sign, because the label states it. */
function SavingsCard({ t, metric, savings: { saved, share }, formatted }) {
  return h(StatCard, {
    label: t(saved < 0 ? `${metric}Extra` : `${metric}Saved`),
    value: formatted.saved + (saved ? ` (${formatPercent(Math.abs(share))})` : ''),
    caption: t('savingsCaption', { actual: formatted.spent, baseline: formatted.whole }),
  })
}

function HistorySection({ t, history, triggerTokens }) {
  const { points, tokens, dollars } = history
  if (points.length < 2) return h(Section, { title: t('requestSizes') }, p('muted', t('noHistory')))
  const formattedTokens = {
    saved: formatShortCount(Math.abs(tokens.saved)),
    spent: formatShortCount(tokens.spent),
    whole: formatShortCount(tokens.whole),
  }
  return h(Section, { title: t('requestSizes') },
    h(RequestChart, { t, points, triggerTokens }),
    div('stat-cards',
      h(SavingsCard, { t, metric: 'tokens', savings: tokens, formatted: formattedTokens }),
      dollars
        ? h(SavingsCard, { t, metric: 'cost', savings: dollars, formatted: dollars.shown })
        : h(StatCard, { label: t('costSaved'), value: MISSING_VALUE, caption: t('noPrices') })),
    p('muted', t('savingsNote', { calls: history.summaryCalls })),
    history.prices.filter(Boolean).map((text) => h('p', { key: text, className: 'ctxl-muted' }, text)))
}
