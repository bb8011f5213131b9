// The installer concatenates the files of this directory into one scope, this file first, after
// the constants NAME, FIELDS, WORDS and STYLE. Text is rendered only as React children, so it is
// never parsed as HTML.
//
// By convention, `h` is React's createElement, and `t(key, values)` is dsh's translation function
// for the `[page]` table of words/*.toml.
const { createElement: h, Fragment, useCallback, useEffect, useRef, useState } = require('react')
const ui = require('@deepseek-ai/dsh-client-ui-primitives')

const MISSING_VALUE = '–'

/** Returns `(classNames, ...children) => element`, which adds the prefix "ctxl-" to each class name. */
function createTagFactory(tag) {
  return (classNames, ...children) => h(tag, { className: classNames.replace(/\S+/g, 'ctxl-$&') }, ...children)
}
const div = createTagFactory('div')
const span = createTagFactory('span')
const p = createTagFactory('p')

function formatCount(number) {
  return number == null ? MISSING_VALUE : Math.round(number).toLocaleString('en')
}

/** For example, "54.9K". */
function formatShortCount(number) {
  return new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 3 }).format(number)
}

function formatPercent(fraction) {
  return `${Math.round(100 * fraction)}%`
}

function formatTime(t, epochSeconds) {
  const format = { month: 'short', day: 'numeric', hour: '2-digit', minute: '2-digit' }
  return new Date(1000 * epochSeconds).toLocaleString(t('language'), format)
}

function formatSizeChange({ before, after }) {
  return `${formatCount(before)} → ${formatCount(after)}`
}
