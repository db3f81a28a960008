// The finalists' times, as the bar chart that --svg draws.
#include <fmt/format.h>

#include <algorithm>

#include "tune/choices.hpp"
#include "tune/summary.hpp"

namespace kvattn::bench {
namespace {

constexpr double chart_width = 900;
constexpr double bars_left = 330;
constexpr double bars_width = 440;
constexpr double row_height = 26;
constexpr const char* attention_colour = "#3b74b0";
constexpr const char* append_colour = "#e08a2e";

std::string svg_text(double x, double y, const std::string& words, const char* attributes = "") {
  std::string escaped;
  for (const char c : words) {
    const bool special = c == '<' || c == '&' || c == '>';
    if (special) escaped += fmt::format("&#{};", static_cast<int>(c));
    if (!special && static_cast<unsigned char>(c) >= ' ') escaped += c;
  }
  return fmt::format("<text x='{:.1f}' y='{:.1f}' {}>{}</text>\n", x, y, attributes, escaped);
}

std::string svg_box(double x, double y, double width, double height, const char* colour) {
  return fmt::format("<rect x='{:.1f}' y='{:.1f}' width='{:.1f}' height='{:.1f}' fill='{}'/>\n", x,
                     y, width, height, colour);
}

std::string chart_row(const Measurement& one, double y, double scale, bool recommended) {
  const double attention = one.attention.median() * scale;
  const double append = one.append.median() * scale;
  const double limit = one.read_seconds * scale;
  const char* const weight = recommended ? "font-weight='bold'" : "";
  return svg_text(20, y + 13, format_name(one.choice), weight) +
         svg_text(150, y + 13, "K " + detail::to_text(one.choice.keys.layout), weight) +
         svg_text(240, y + 13, "V " + detail::to_text(one.choice.values.layout), weight) +
         svg_box(bars_left, y, attention, 17, attention_colour) +
         svg_box(bars_left + attention, y, append, 17, append_colour) +
         svg_box(bars_left + limit - 1, y - 2, 2, 21, "black") +
         svg_text(bars_left + std::max(attention + append, limit) + 6, y + 13,
                  show_time(one.step.median()), weight);
}

std::string chart_legend(double y) {
  return svg_box(20, y - 11, 12, 12, attention_colour) + svg_text(38, y, "attention") +
         svg_box(130, y - 11, 12, 12, append_colour) + svg_text(148, y, "append") +
         svg_box(230, y - 13, 2, 16, "black") + svg_text(238, y, "time just to read the bytes") +
         svg_text(440, y, "recommended", "font-weight='bold'");
}

/// A bar for each finalist, from `y` down. It moves `y` past them.
std::string chart_rows(const Report& report, double& y) {
  const std::vector<Measurement>& finalists = report.results.finalists;
  double longest = 0;
  for (const Measurement& one : finalists) {
    longest = std::max({longest, one.attention.median() + one.append.median(), one.read_seconds});
  }
  std::string rows;
  for (std::size_t i = 0; i < finalists.size(); ++i) {
    rows += chart_row(finalists[i], y, bars_width / longest, i == report.advice.best);
    y += row_height;
  }
  return rows;
}

}  // namespace

std::string to_svg(const Job& job, Reports reports) {
  std::string body;
  double y = 0;
  for (std::size_t kind = 0; kind < reports.size(); ++kind) {
    const Settings& settings = reports[kind].settings;
    body +=
        svg_text(20, y + 28, describe_workload(settings.workload), "font-weight='bold'") +
        svg_text(20, y + 48, describe(job.model.kinds[kind]) + "; " + describe_machine(settings));
    y += 68;
    body += chart_rows(reports[kind], y);
  }
  return fmt::format(
      "<svg xmlns='http://www.w3.org/2000/svg' width='{}' height='{}' font-family='sans-serif' "
      "font-size='13'>\n{}{}{}</svg>\n",
      chart_width, y + 40, svg_box(0, 0, chart_width, y + 40, "white"), body, chart_legend(y + 20));
}

}  // namespace kvattn::bench
