// Estimates every route, in both orientations, on every grid of threads, and takes the cheapest.
#include <limits>
#include <sstream>

#include "cpu/routes/list.h"

namespace fastgemm::cpu {
namespace {

constexpr int64_t kMostPartialSums = 1 << 20;

// See rule.h.
struct Rule {
  std::string_view name;
  void (*offer)(const Query&, Plan, const Accept&);
  Limits (*block)(const Job&, Plan&);
  Work (*cost)(const Costs&);
};

template <class... Rules>
constexpr auto rules_of(RouteList<Rules...>) {
  return std::array{Rule{Rules::kName, Rules::offer, Rules::block, Rules::cost}...};
}
constexpr auto kRules = rules_of(Routes{});

Job largest_job(const Query& query, const Plan& plan) {
  const auto largest = [](int64_t size, int64_t parts, int64_t unit) {
    return std::min(size, ceil_div(ceil_div(size, unit), parts) * unit);
  };
  const Shape& shape = query.shape;
  return {query, largest(shape.m, plan.row_parts, 1),
          largest(shape.n, plan.col_parts, plan.col_unit),
          largest(shape.k, plan.depth_parts, kDepthUnit)};
}

void choose_blocking(const Job& job, Plan& plan) {
  plan.panel = job.tile().outer_cols;
  const Limits most = kRules[plan.route].block(job, plan);
  plan.kc = std::min(plan.kc, round_up(job.k, kDepthUnit));
  plan.mc = even_block(job.m, most.rows, most.row_unit);
  // With one K block no sums are kept from panel to panel, so nothing limits NC.
  plan.nc = job.k <= plan.kc ? round_up(job.n, plan.panel)
                             : even_block(job.n, most.sums / plan.mc, plan.panel);
  // A large output is not in cache, and a narrow panel of it is no stream for the hardware.
  plan.prefetch_output = plan.mc > 48 && plan.panel == 64;
}

class Search {
 public:
  Search(const Shape& shape, const Machine& machine) : shape_(shape), machine_(machine) {}

  bool found() const { return best_cost_ < std::numeric_limits<double>::infinity(); }
  const Plan& best() const { return best_; }

  void try_routes(int first, int end) {
    for (const bool transposed : {false, true}) {
      if (transposed && !(shape_.single && shape_.format == FormatId::dense)) break;
      const Shape shape = transposed ? shape_.transposed() : shape_;
      const Query query{shape, machine_};
      Plan plan{.transposed = transposed, .vnni = machine_.vnni, .col_unit = query.tile().lanes};
      for (plan.route = first; plan.route < end; ++plan.route)
        kRules[plan.route].offer(query, plan, [&](const Plan& way) { try_grids(query, way); });
    }
  }

 private:
  void try_grids(const Query& query, Plan plan) {
    const Shape& shape = query.shape;
    // Two threads never share a cache line of a piece, nor decode the same run of inputs.
    if (shape.pieces == Pieces::of_columns) plan.col_unit = (plan.panel_unit = kPiece) / 2;
    if (shape.backward) plan.col_unit = std::max(plan.col_unit, query.format().input_unit);
    if (try_grid(query, plan, 1) < kWake) return;
    const int64_t col_units = ceil_div(shape.n, plan.col_unit),
                  depth_units = ceil_div(shape.k, kDepthUnit);
    const bool may_split_depth =
        plan.splits_depth && shape.single && shape.batch == 1 && shape.order == Order::any;
    // Fewer threads win when waking them all costs more than it saves.
    for (int64_t threads = shape.threads; threads > 1; threads /= 2) {
      if (shape.batch > 1) try_grid(query, plan, threads);
      Plan cut = plan;
      for (cut.depth_parts = 1; cut.depth_parts <= std::min(threads, depth_units);
           cut.depth_parts = next_count(cut.depth_parts, threads)) {
        if (cut.depth_parts > 1 &&
            (!may_split_depth || cut.depth_parts * shape.m * shape.n > kMostPartialSums))
          break;
        // With a batch, each entry may be cut among all the threads or among its own share of them.
        for (const int64_t sharers :
             {threads / cut.depth_parts, shape.batch > 1 ? threads / shape.batch : 0}) {
          for (int64_t rows = 1; rows <= sharers; rows = next_count(rows, sharers)) {
            cut.row_parts = std::min(rows, shape.m);
            cut.col_parts = std::min(sharers / cut.row_parts, col_units);
            try_grid(query, cut, threads);
            if (rows >= shape.m) break;
          }
        }
      }
    }
  }

  // Counts between this one and the next leave the same total / count for the other dimensions.
  static int64_t next_count(int64_t count, int64_t total) {
    return count < total ? total / (total / (count + 1)) : total + 1;
  }

  double try_grid(const Query& query, Plan plan, int64_t threads) {
    const int64_t tasks = query.shape.batch * plan.row_parts * plan.col_parts * plan.depth_parts;
    plan.workers = std::min(threads, tasks);
    const Job job = largest_job(query, plan);
    choose_blocking(job, plan);
    const Costs costs{job, plan};
    const double cost = costs.total(kRules[plan.route].cost(costs));
    if (cost < best_cost_) {
      best_cost_ = cost;
      best_ = plan;
    }
    return cost;
  }

  const Shape& shape_;
  const Machine& machine_;
  Plan best_;
  double best_cost_ = std::numeric_limits<double>::infinity();
};

}  // namespace

Plan make_plan(const Shape& shape, const Machine& machine) {
  Search search(shape, machine);
  if (shape.route != kAnyRoute) search.try_routes(shape.route, shape.route + 1);
  if (!search.found()) search.try_routes(0, kRules.size());
  return search.best();
}

std::string describe(const Plan& plan) {
  std::ostringstream text;
  text << kRules[plan.route].name << (plan.bf16_pairs ? " bf16" : "") << (plan.tf32 ? " tf32" : "")
       << (plan.lane_order ? " lane-order" : "") << (plan.b_in_place ? " in-place" : "")
       << (plan.transposed ? " transposed" : "") << " mc=" << plan.mc << " nc=" << plan.nc
       << " kc=" << plan.kc << " grid=" << plan.row_parts << "x" << plan.col_parts << "x"
       << plan.depth_parts << " unit=" << plan.col_unit << " threads=" << plan.workers;
  return text.str();
}

std::vector<std::string> route_names() {
  std::vector<std::string> names;
  for (const Rule& rule : kRules) names.emplace_back(rule.name);
  return names;
}

int find_route(std::string_view name) {
  for (size_t route = 0; route < kRules.size(); ++route) {
    if (kRules[route].name == name) return route;
  }
  throw std::invalid_argument("there is no route called '" + std::string(name) + "'");
}

}  // namespace fastgemm::cpu
